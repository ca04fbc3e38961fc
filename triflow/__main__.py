"""``python -m triflow``."""

from triflow.cli import main

raise SystemExit(main())
