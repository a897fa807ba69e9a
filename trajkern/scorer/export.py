"""Exports a fitted scorer and its model as one graph of standard operators, for `torch.export` and ONNX."""

import copy
import json
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

from trajkern.core.errors import ExportError
from trajkern.core.optional import import_optional
from trajkern.detectors import Detector
from trajkern.detectors.framework.graph import all_components
from trajkern.io.atomic import FilePath, replacing
from trajkern.models import Recorder
from trajkern.models.inputs import Inputs
from trajkern.models.signature import IMAGE_KEYS
from trajkern.ops.base import Op, exportable
from trajkern.ops.knn.segments import SegmentedBank
from trajkern.scorer.run import judged, score_inputs
from trajkern.scorer.state import State

_OUTPUTS = ("logits", "label", "score", "p_value", "is_ood", "heat_map", "mask")


class _Graph(nn.Module):
    def __init__(self, recorder: Recorder, state: State, rate: float, example: Inputs, names: list[str]) -> None:
        super().__init__()
        self.model = recorder.model  # so that its weights are exported as parameters
        detector, head, calibration = _with_exportable_ops(state.detector), state.head, state.calibration
        columns = head.classes if isinstance(head.classes, Tensor) else None  # a graph holds no strings

        def run(*args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
            tensors = iter(signature.bind(*args, **kwargs).args)
            scored = score_inputs(recorder, detector, head, example.map(lambda _: next(tensors)))
            out = judged(scored, calibration, rate, columns)
            fields = {name: getattr(out, name) for name in _OUTPUTS}
            return {name: value for name, value in fields.items() if value is not None}

        # The tracer names the program's inputs after the parameters, and cannot guard the sizes of `**kwargs`.
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(run)["__signature__"] = signature = Signature(parameters)
        self.forward = run


def export_program(
    recorder: Recorder, state: State, rate: float, example: Inputs, *, by_name: bool = False
) -> ExportedProgram:
    """Exports a program that takes the tensors of `example` as they were passed, or with `by_name` all as keywords."""
    if recorder.perturbations:
        raise ExportError(
            f"{state.detector.name} cannot be exported, as it takes the model's gradient or runs it again: "
            "choose another detector"
        )
    if (main := example.main).ndim < 2 or not len(main):
        raise ValueError(
            f"example must be a batch of at least one image or other input, not of shape {tuple(main.shape)}"
        )
    # The tracer takes a batch of one for a constant.
    example = example.repeat_first(2).map(lambda tensor: tensor.to(recorder.device))
    recorder(example)  # finds the model's structure, which needs real tensors
    tensors = _by_short_name(example)
    positional = 0 if by_name else len(Inputs(example.args).tensors)
    args, kwargs = tuple(tensors.values())[:positional], dict(list(tensors.items())[positional:])
    is_images = len(args) == 1 and not kwargs
    shapes = torch.export.ShapesCollection()
    for tensor in tensors.values():
        if tensor.shape[:1] == (2,):
            # Lengths stay free wherever the model allows it.
            lengths = () if is_images and (main.is_floating_point() or main.ndim > 2) else range(1, tensor.ndim)
            shapes[tensor] = {0: Dim.DYNAMIC, **dict.fromkeys(lengths, Dim.AUTO)}
    graph = _Graph(recorder, state, rate, example, ["images"] if is_images and not state.vectors else list(tensors))
    with torch.no_grad():
        return torch.export.export(graph, args, kwargs, dynamic_shapes=shapes, strict=False)


def export_onnx(program: ExportedProgram, state: State, path: FilePath) -> None:
    if torch.__version__ < "2.8":
        raise ExportError(f"ONNX export needs torch 2.8 or newer, not {torch.__version__}: upgrade, or use export")
    import_optional("onnxscript", "onnx onnxscript")
    names = program.call_spec.out_spec.context
    inputs = program.graph_signature.user_inputs
    single: dict[str, Any] = {"input_names": list(inputs), "dynamic_shapes": [{0: "batch"}]}
    options = single if inputs in (("images",), ("vectors",)) else {}
    onnx = torch.onnx.export(program, output_names=names, dynamo=True, verbose=False, **options)
    assert onnx is not None
    if state.head.classes is not None:
        onnx.model.metadata_props["classes"] = json.dumps(state.head.classes.tolist(), default=str)
    with replacing(path) as draft:
        onnx.save(draft)


def is_by_name(example: Any, call: Inputs) -> bool:
    """Tells whether the user named every input. A dict with images alone makes a program that takes them bare."""
    given = example[0] if isinstance(example, tuple | list) else example
    return given is None or (
        isinstance(given, Mapping) and (len(call.tensors) > 1 or given.keys().isdisjoint(IMAGE_KEYS))
    )


def _by_short_name(example: Inputs) -> dict[str, Tensor]:
    """Names each tensor by its parameter or, if the model takes a dict, by its key."""
    short = {name.rpartition(".")[2]: tensor for name, tensor in example.tensors.items()}
    if len(short) == len(example.tensors) and all(name.isidentifier() for name in short):
        return short
    return {f"input_{number}": tensor for number, tensor in enumerate(example.tensors.values())}


def _with_exportable_ops(detector: Detector) -> Detector:
    values = tree_leaves([part.state for part in all_components([detector])])
    ops = [value for value in values if isinstance(value, Op)]
    ops += [segment for value in values if isinstance(value, SegmentedBank) for segment in value.segments]
    return copy.deepcopy(detector, {id(op): exportable(op) for op in ops})
