"""Runs the command line as `python -m trajkern`."""

import sys

from trajkern.cli import main

sys.exit(main())
