"""Records a model that is under `torch.compile`, with the backend and the options that its user chose.

A compiled graph is not guarded on hooks, so one that was made without them would skip them, and the reverse. Each pass
therefore runs a shallow copy of the model, which shares its weights. Only the copy has hooks, and its hooked modules
have subclasses of their own, on which graphs are guarded. So neither side can get the other's graph.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.forking import fork_safe_lock
from trajkern.models.collector import Collector, Outputs
from trajkern.models.hooks import (
    HOOK_TABLES,
    PRE_HOOK_TABLES,
    any_compiled,
    eval_with_hooks,
    is_compiled_function,
    wrappers,
)
from trajkern.models.inputs import Inputs
from trajkern.models.mask_forms import KNOWN_MASKS
from trajkern.models.outputs import tensors_in
from trajkern.models.signature import parameter_names
from trajkern.models.structure import Tap

_HOOK_ID = -1  # torch's own count up from 0
_REPLACED = ("_modules", "_compiled_call_impl", "forward", *PRE_HOOK_TABLES, *HOOK_TABLES)
_SAME_RESULTS = 1e-3  # of the largest value; both sides run the same operators, but a GPU's may not repeat exactly
_first_pass_lock = fork_safe_lock()
_function_numbers = count()

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class _NotRecordedError(RuntimeError):
    """The copy of the model does not do what the model does."""


class CompiledModel:
    """Runs the passes of a model compiled if its user compiled it, and warns once where it cannot.

    Args:
        model: The model as its user gave it, with any wrappers. It may also be compiled in place later.
        for_scoring: Whether the states are to be views of one tensor.
    """

    def __init__(self, model: nn.Module, for_scoring: bool = False) -> None:
        self._given, self._for_scoring = model, for_scoring
        *self._wrappers, self._model = wrappers(model)
        self._compiler: Compiler | None = None
        self._function: Callable[..., Any] = _call
        self._plans: dict[frozenset[nn.Module], _Plan] = {}
        self._has_failed = self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModel, (self._given, self._for_scoring)

    def run(
        self, modules: Sequence[nn.Module], inputs: Inputs, collector: Collector, eagerly: Callable[[], Outputs]
    ) -> Outputs:
        """Fills `collector` from a compiled pass, or else returns what `eagerly` does."""
        compiler = self._users_compiler()
        if compiler is None or (compiler is self._compiler and self._has_failed):
            return eagerly()
        if collector.maps or collector.taps.structure.noise is not None:
            self._warn("the detector reads whole feature maps" if collector.maps else "it draws random numbers")
            return eagerly()
        try:
            is_first = compiler is not self._compiler
            with _first_pass_lock if is_first else nullcontext():
                if compiler is not self._compiler:
                    return self._first_pass(compiler, modules, inputs, collector)
            return eagerly() if self._has_failed else self._pass(modules, inputs, collector)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a backend may raise anything
            reason = str(error).strip().partition("\n")[0]
            lasts = is_first or type(error).__module__.startswith((__name__, "torch._dynamo", "torch._inductor"))
        outputs = eagerly()  # which raises if the input was at fault
        if lasts:
            self._compiler, self._has_failed = compiler, True
        self._warn(f"its compiled pass failed: {reason}")
        return outputs

    def warn_if_compiled(self, modules: Sequence[nn.Module], reason: str) -> None:
        if not self._has_warned and (self._users_compiler() or any_compiled(modules)):
            self._warn(reason)

    def warn_of_parts(self) -> None:
        if self._users_compiler() is None:
            self._warn("only parts of it are compiled. Compile the whole model to keep the gain")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = type(self._model).__name__
            warnings.warn(f"{name} is compiled, but trajkern runs it eagerly, because {reason}", stacklevel=2)

    def _users_compiler(self) -> Compiler | None:
        """Returns the decorator that `torch.compile` made of the user's backend and options."""
        forwards = [each.forward for each in (*self._wrappers, self._model)]
        for function in (self._model._compiled_call_impl, *forwards):
            if is_compiled_function(function):
                return _decorator_of(function)
        return None

    def _first_pass(
        self, compiler: Compiler, modules: Sequence[nn.Module], inputs: Inputs, collector: Collector
    ) -> Outputs:
        # torch keeps graphs for each code object, up to a limit, and the sizes that it has seen under the code's name.
        code = _call.__code__.replace(co_name=f"recorded_{next(_function_numbers)}")
        self._function = compiler(FunctionType(code, globals()))
        with torch.inference_mode(False):
            own = inputs.map(Tensor.clone)  # a pass that fails may have written to them
        outputs = self._pass(modules, own, collector, checks_copies=True)
        _check_same_results(modules, self._plans[frozenset(collector.before)], inputs)
        self._has_failed, self._compiler = False, compiler
        return outputs

    def _pass(
        self, modules: Sequence[nn.Module], inputs: Inputs, collector: Collector, checks_copies: bool = False
    ) -> Outputs:
        before = collector.before
        if (plan := self._plans.get(key := frozenset(before))) is None:
            plan = self._plans[key] = _Plan(modules, collector)
        # Masks apply in the order of the calls. Otherwise separate logs save a graph for each length of a shared one.
        shared: list[Any] = []
        pools = not before
        pre_hooks = {module: _InputLog(plan.parameters[module], shared) for module in before}
        hooks = {
            module: _OutputLog(calls, module in plan.heads, pools, [] if pools else shared)
            for module, calls in plan.calls.items()
        }
        with eval_with_hooks(modules, {}, compiled=True):
            copies = plan.copies(pre_hooks, hooks)
            returned = self._function(copies[self._model], inputs.args, inputs.kwargs)
            if checks_copies:
                _check_same_attributes(copies)
            for module, hook in hooks.items():
                if hook.count != len(hook.taps):
                    raise _NotRecordedError(f"{plan.names[module]!r} is not reached through the model's submodules")
            owners = {hook: module for module, hook in pre_hooks.items()}
            for source, first, second in [entry for hook in hooks.values() for entry in hook.log] if pools else shared:
                if isinstance(source, _InputLog):
                    before[owners[source]](owners[source], first, second)
                else:
                    (collector.add_pooled if pools else collector.add)(source, first, second)
            outputs = collector.outputs(returned)
            return _copied(outputs, self._for_scoring) if pools else outputs


def _copied(outputs: Outputs, one_buffer: bool) -> Outputs:
    """Copies what the graph pooled, since a backend that replays CUDA graphs reuses the memory of its results."""
    features, logits, states, readings, _ = outputs
    if one_buffer and states:
        states = list(torch.cat(states, 1).split_with_sizes([state.shape[1] for state in states], 1))
    else:
        states = [state.clone() for state in states]
    return Outputs(features.clone(), None if logits is None else logits.clone(), states, readings)


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _decorator_of(function: Any) -> Compiler:
    """Returns the object that compiled `function`. torch offers no way to it but the function's closure."""
    function = getattr(function, "__func__", function)
    decorator: Compiler = function.__closure__[function.__code__.co_freevars.index("self")].cell_contents
    return decorator


class _OutputLog:
    """Its hook runs in the graph. It logs each recorded call's tensors, pooled or else copied."""

    def __init__(self, taps: tuple[Tap | None, ...], is_head: bool, pools: bool, log: list[Any]) -> None:
        self.taps, self.is_head, self.pools, self.log, self.count = taps, is_head, pools, log, 0

    def hook(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        tap = self.taps[self.count] if self.count < len(self.taps) else None
        self.count += 1
        if tap is not None and (tensor := tap.output_of(output)) is not None:
            given = self._kept(tap, tap.input_of(args, kwargs)) if self.is_head else None
            self.log.append((tap, given, self._kept(tap, tensor)))

    def _kept(self, tap: Tap, tensor: Tensor) -> Tensor:
        return tap.pooling(tensor) if self.pools else tensor.clone()


class _InputLog:
    """Its hook runs in the graph. It logs a call's masks, or without `parameters` its first argument."""

    def __init__(self, parameters: list[str] | None, log: list[Any]) -> None:
        self.parameters, self.log = parameters, log

    def hook(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.parameters is None:
            self.log.append((self, args[:1], {}))
            return
        masks = {}
        for name, value in [*zip(self.parameters, args, strict=False), *kwargs.items()]:
            if name in KNOWN_MASKS and isinstance(value, Tensor) and value.ndim == KNOWN_MASKS[name][1]:
                masks[name] = value
        self.log.append((self, (), masks))


class _Plan:
    """Knows which modules get hooks, and so which must be copied: those, and all that contain one."""

    def __init__(self, modules: Sequence[nn.Module], collector: Collector) -> None:
        taps = collector.taps
        self.names = {module: name for name, module in modules[0].named_modules()}
        self.heads = {call.module for call in taps.head_calls}
        traced: Counter[nn.Module] = Counter()
        for tap in list(taps.by_call.values())[:1]:
            root = tap.call
            while root.parent is not None:
                root = root.parent
            traced.update(call.module for call in (root, *root.descendants()))
        self.calls = {
            module: tuple(taps.by_call.get((module, repeat)) for repeat in range(traced[module]))
            for module in taps.modules
        }
        self.parameters = {
            module: None
            if isinstance(module, nn.Embedding) or module is taps.to_vocabulary
            else parameter_names(module)
            for module in collector.before
        }
        hooked = {*self.calls, *self.parameters, modules[0]}
        self._copied = [module for module in modules if not hooked.isdisjoint(module.modules())]

    def copies(
        self, pre_hooks: dict[nn.Module, _InputLog], hooks: dict[nn.Module, _OutputLog]
    ) -> dict[nn.Module, nn.Module]:
        """Returns the copy of each such module. They are made for each pass, so that none can be out of date."""
        copies: dict[Any, Any] = {}
        for module in self._copied:
            kind: Any = type(module)
            copies[module] = object.__new__(_subclass(kind) if module in hooks or module in pre_hooks else kind)
        for module, copy in copies.items():
            own = vars(copy)
            own.update(vars(module))
            own["_modules"] = {name: copies.get(child, child) for name, child in module._modules.items()}
            own.pop("_compiled_call_impl", None)  # which calls the original
            if "forward" in own and _is_own_forward(module, own["forward"]):
                del own["forward"]
            for tables, added in ((PRE_HOOK_TABLES, pre_hooks), (HOOK_TABLES, hooks)):
                if module in added:
                    # A method, since torch 2.6 would compile again for each new callable object.
                    for name, value in zip(tables, (added[module].hook, True), strict=True):
                        own[name] = own[name].copy()
                        own[name][_HOOK_ID] = value
        return copies


@cache
def _subclass(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def _is_own_forward(module: nn.Module, forward: Any) -> bool:
    """Tells whether `forward` is only the compiled form of the method in the module's class."""
    original = getattr(forward, "_torchdynamo_orig_callable", None)
    return inspect.ismethod(original) and original.__self__ is module and original.__func__ is type(module).forward


def _check_same_attributes(copies: dict[nn.Module, nn.Module]) -> None:
    """Refuses a model that passes values through attributes, as one might be set on a module and read from its copy."""
    for module, copy in copies.items():
        first, second = vars(module), vars(copy)
        for name in first.keys() | second.keys():
            if name not in _REPLACED and first.get(name) is not second.get(name):
                raise _NotRecordedError(f"{type(module).__name__} sets its attribute {name!r} as it runs")


def _check_same_results(modules: Sequence[nn.Module], plan: _Plan, inputs: Inputs) -> None:
    """Refuses a model that looks a submodule up, as in `if block in self.chosen`, since a copy is not found there."""
    results = []
    with eval_with_hooks(modules, {}):
        for model in (modules[0], plan.copies({}, {})[modules[0]]):
            sample = inputs.repeat_first(2)
            results.append(
                [x.float().nan_to_num(0, 0, 0) for x in tensors_in(_call(model, sample.args, sample.kwargs))]
            )
    for own, copied in zip(*results, strict=True):
        if own.shape != copied.shape or (own.numel() and (own - copied).abs().max() > _SAME_RESULTS * own.abs().max()):
            raise _NotRecordedError("a copy of it gives other results, as when it tells submodules apart by identity")
