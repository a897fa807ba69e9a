# For type checkers: _compat.py provides this module at run time.
from trajkern.io.storage import *  # noqa: F403
