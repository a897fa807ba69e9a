import sys
from importlib.util import find_spec
from types import ModuleType

import pytest


@pytest.fixture
def openood(monkeypatch):
    """The real package if it is installed, which no index offers; otherwise only its base class's constructor."""
    if find_spec("openood") is None:

        class BasePostprocessor:
            def __init__(self, config):
                self.config = config

        package, module = ModuleType("openood"), ModuleType("openood.postprocessors")
        package.postprocessors, module.BasePostprocessor = module, BasePostprocessor
        monkeypatch.setitem(sys.modules, package.__name__, package)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    yield __import__("openood.postprocessors")
    sys.modules.pop("trajkern.integrations.openood", None)
