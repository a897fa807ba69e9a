# For type checkers: _compat.py provides this module at run time.
from trajkern.core.errors import *  # noqa: F403
