# For type checkers: _compat.py provides this module at run time.
from trajkern.core.metrics import *  # noqa: F403
