"""Rules as they act on a flow's columns."""
