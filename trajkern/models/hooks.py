"""Runs one pass of a caller's model with hooks and in eval mode, and leaves the model as it was found."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import nn

from trajkern.core.forking import fork_safe_lock
from trajkern.models.advice import advice_on_model

Hooks = Mapping[nn.Module, Callable[..., None]]

PRE_HOOK_TABLES = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
HOOK_TABLES = ("_forward_hooks", "_forward_hooks_with_kwargs")

_pass_numbers = count(-2, -1)  # they are the ids of the passes' hooks, and torch's own count up from 0
_lock = fork_safe_lock()
# The modules of each running pass, and those taken out of training mode. The last pass to use one puts it back.
_running: dict[int, Sequence[nn.Module]] = {}
_switched: set[nn.Module] = set()
# torch's switch for running compiled code eagerly is process-wide, so overlapping passes share one use of it.
_eager_passes = 0
_eager_stance = ExitStack()


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model inside `torch.compile` and data-parallel wrappers, which skip hooks or run them elsewhere."""
    return wrappers(model)[-1]


def wrappers(model: nn.Module) -> list[nn.Module]:
    """Returns the wrappers that `unwrap` removes, from the outside in, and then the model inside them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}{advice_on_model(model)}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    name = "module" if is_parallel else "_orig_mod"
    inner = model._modules[name] if name in model._modules else None  # noqa: SIM401 - TorchScript's has no `get`
    return [model] if inner is None else [model, *wrappers(inner)]


@contextmanager
def eval_with_hooks(
    modules: Sequence[nn.Module],
    after: Hooks,
    before: Hooks | None = None,
    *,
    gradients: bool = False,
    compiled: bool = False,
) -> Iterator[bool]:
    """Holds `modules` in eval mode, with hooks `before` and `after` their calls that see only this thread's pass.

    The modules must come parents first, as `model.modules()` gives them. Unless `compiled` is set, their compiled parts
    run eagerly, since they would skip the hooks or try to compile them. It yields whether that was necessary.
    """
    # The hooks go straight into torch's tables, as a handle for each would cost as much as the pooling.
    tables: list[dict[int, Any]] = []
    this_pass = next(_pass_numbers)
    try:
        with _lock:
            _running[this_pass] = modules
            # One walk finds the few modules that may be in training or compiled.
            unusual = [
                module
                for module, own in zip(modules, map(vars, modules), strict=True)
                if own.get("training", True) or "_compiled_call_impl" in own or "forward" in own
            ]
            if training := [module for module in unusual if module.training]:
                _switched.update(training)
                _set_modes(dict.fromkeys(modules, False), busy=set())
            for hooks, (name, with_kwargs) in ((before or {}, PRE_HOOK_TABLES), (after, HOOK_TABLES)):
                filtered = {hook: _in_this_thread(hook) for hook in set(hooks.values())}
                for module, hook in hooks.items():
                    tables += (flags := getattr(module, with_kwargs)), (table := getattr(module, name))
                    flags[this_pass], table[this_pass] = True, filtered[hook]
        # Detectors train on the results, which autograd refuses for tensors made in inference mode.
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            if compiled or not (any(map(_is_compiled, unusual)) or _has_compiled_class(modules)):
                yield False
            else:
                with _uncompiled():
                    yield True
    finally:
        with _lock:
            for table in reversed(tables):
                table.pop(this_pass, None)
            _running.pop(this_pass, None)
            if _switched and not _switched.isdisjoint(modules):
                busy = set().union(*_running.values())
                modes = {module: module in _switched for module in modules if module not in busy}
                _switched.difference_update(modes)
                _set_modes(modes, busy)


def _set_modes(modes: dict[nn.Module, bool], busy: set[nn.Module]) -> None:
    """Switches modules by their own `train` and `eval`, which may clear a cache, unless that would reach a busy one."""
    if all(map(_has_plain_mode, modes)):  # `train` would take ten times as long to do the same
        for module, training in modes.items():
            vars(module)["training"] = training
        return
    try:
        for module, training in modes.items():
            if module.training != training and (not busy or busy.isdisjoint(module.modules())):
                with suppress(NotImplementedError):  # an exported program has one mode
                    module.train() if training else module.eval()
    finally:
        # An override may fail, or choose other modes for its children.
        for module, training in modes.items():
            if module.training != training:
                module.training = training


def _has_plain_mode(module: nn.Module) -> bool:
    kind, own = type(module), vars(module)
    overrides = kind.train is not nn.Module.train or kind.eval is not nn.Module.eval or "train" in own or "eval" in own
    return "training" in own and not overrides and kind.__setattr__ is nn.Module.__setattr__


@contextmanager
def _uncompiled() -> Iterator[None]:
    global _eager_passes
    with _lock:
        if not _eager_passes:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_passes += 1
    try:
        yield
    finally:
        with _lock:
            _eager_passes -= 1
            if not _eager_passes:
                _eager_stance.close()


def any_compiled(modules: Sequence[nn.Module]) -> bool:
    """Tells whether a module was compiled by `module.compile()`, or by `torch.compile` of it or its `forward`."""
    return any(map(_is_compiled, modules)) or _has_compiled_class(modules)


def _is_compiled(module: nn.Module) -> bool:
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or is_compiled_function(own.get("forward"))


def _has_compiled_class(modules: Sequence[nn.Module]) -> bool:
    return any(map(_has_compiled_forward, set(map(type, modules))))


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


@lru_cache(1024)
def _has_compiled_forward(kind: type) -> bool:
    return is_compiled_function(inspect.getattr_static(kind, "forward"))


def _in_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
    thread = threading.get_ident()

    def filtered(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            hook(*arguments)

    return filtered
