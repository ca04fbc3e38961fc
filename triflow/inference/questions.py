"""TRANSITIONAL."""

from triflow.inference.arguments import row_labels as row_labels
