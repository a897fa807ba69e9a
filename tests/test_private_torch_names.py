"""torch may drop a private name in any release. Each one in the source needs a check here of what we rely on."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import trajkern

PRIVATE = re.compile(r"_[A-Za-z]\w*")
TORCH_PATH = re.compile(r"torch(\.\w+)*\._[A-Za-z][\w.]*")


def _hook_is_in(table, register):
    module = nn.Identity()
    return getattr(module, register)(lambda *_: None, with_kwargs=True).id in getattr(module, table)


def _counts_writes():
    before = (tensor := torch.zeros(2))._version
    return tensor.add_(1)._version > before


def _compiles_in_place():
    (module := nn.Identity()).compile(backend="eager")
    return nn.Identity()._compiled_call_impl is None and callable(vars(module)["_compiled_call_impl"])


def _has_raw_stream():
    if torch.backends.cuda.is_built():
        return callable(torch._C._cuda_getCurrentRawStream)
    return "def _cuda_getCurrentRawStream(" in (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text("utf-8")


def _names_extra_state():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    return list(Extra().state_dict()) == ["_extra_state"]


def _pytree():
    return import_module("torch.utils._pytree")


CHECKS = {
    "_C": lambda: Path(torch._C.__file__).suffix in (".so", ".pyd"),
    "_base": lambda: (whole := torch.zeros(2, 2))[0]._base is whole,
    "_compiled_call_impl": _compiles_in_place,
    "_cuda_getCurrentRawStream": _has_raw_stream,
    "_extra_state": _names_extra_state,
    "_forward_hooks": lambda: _hook_is_in("_forward_hooks", "register_forward_hook"),
    "_forward_hooks_with_kwargs": lambda: _hook_is_in("_forward_hooks_with_kwargs", "register_forward_hook"),
    "_forward_pre_hooks": lambda: _hook_is_in("_forward_pre_hooks", "register_forward_pre_hook"),
    "_forward_pre_hooks_with_kwargs": lambda: _hook_is_in(
        "_forward_pre_hooks_with_kwargs", "register_forward_pre_hook"
    ),
    "_get_backend": lambda: "device" in torch.distributed.ProcessGroup._get_backend.__doc__,
    "_metadata": lambda: "version" in nn.BatchNorm1d(1).state_dict()._metadata[""],
    "_modules": lambda: vars(nn.Sequential(child := nn.Identity()))["_modules"] == {"0": child},
    "_orig_mod": lambda: torch.compile(inner := nn.Identity(), backend="eager")._modules["_orig_mod"] is inner,
    "_parameters": lambda: (layer := nn.Linear(1, 1))._parameters["weight"] is layer.weight,
    "_torchdynamo_disable": lambda: torch.compiler.disable(lambda: 0)._torchdynamo_disable,
    "_torchdynamo_orig_callable": lambda: (
        torch.compile(_counts_writes, backend="eager")._torchdynamo_orig_callable is _counts_writes
    ),
    "_version": _counts_writes,
    "torch._dynamo": lambda: import_module("torch._dynamo.exc").Unsupported.__module__.startswith("torch._dynamo"),
    "torch._inductor": lambda: import_module("torch._inductor.exc").CppCompileError.__module__.startswith("torch._ind"),
    "torch.utils._pytree.tree_leaves": lambda: _pytree().tree_leaves({"a": [1, 2]}) == [1, 2],
    "torch.utils._pytree.tree_map_only": lambda: _pytree().tree_map_only(int, str, [1, 2.0]) == ["1", 2.0],
}
NOT_TORCHS = {
    *("_abc_impl", "_asdict", "_make", "_replace", "_core", "_reconstruct"),  # Python's and NumPy's
    "_c_image",  # pillow-heif's
    *("_mask", "_mean", "_low", "_high", "_x2"),  # the ends of other names
    *("_borrow_threads", "_fit_state", "_traces", "_indices"),  # trajkern's own
}


def _defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return [name]
        case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
            return [name]
    return []


def _used(node):
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
            return [name] if PRIVATE.fullmatch(name) or TORCH_PATH.fullmatch(name) else []
        case ast.Import(names=names):
            return [each.name for each in names if TORCH_PATH.fullmatch(each.name)]
        case ast.ImportFrom(module=module, names=names):
            return [path for each in names if TORCH_PATH.fullmatch(path := f"{module}.{each.name}")]
    return []


def foreign_names(sources):
    """The private attributes, strings and imports that the sources do not define, or that torch defines too."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    own = {name for node in nodes for name in _defined(node)} - {*dir(torch.Tensor), *dir(nn.Module())}
    private = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr in own and node.attr[0] == "_"]
    own -= {node.attr for node in private if ast.unparse(node).startswith(("torch.", "nn."))}
    return {name for node in nodes for name in _used(node)} - own


@pytest.mark.parametrize("name", CHECKS)
def test_torch_still_has_it(name):
    assert CHECKS[name]()


def test_every_private_name_in_the_source_has_a_check_and_every_check_a_use():
    sources = [path.read_bytes() for path in Path(trajkern.__file__).parent.rglob("*.py")]
    assert sorted((foreign_names(sources) - NOT_TORCHS) ^ CHECKS.keys()) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch.nn.functional._new(x)", "_new"),
        ("getattr(module, '_new', None)", "_new"),
        ("vars(module)['_new'] = 1", "_new"),
        ("torch.load(path, _new=1)", "_new"),
        ("self._stack = torch._stack", "_stack"),
        ("self._buffers = module._buffers", "_buffers"),
        ("from torch.fx import _new", "torch.fx._new"),
        ("from torch._new import thing", "torch._new.thing"),
        ("import torch._new as new", "torch._new"),
        ("import_module('torch._new')", "torch._new"),
    ],
)
def test_a_new_use_is_found(source, name):
    assert foreign_names([source, "self._own = other._own"]) == {name}
