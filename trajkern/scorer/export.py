"""Exports a fitted scorer and its model as one graph of standard operators, for `torch.export` and ONNX."""

import copy
import json

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trajkern.core.errors import ExportError
from trajkern.core.optional import import_optional
from trajkern.detectors import Detector
from trajkern.detectors.framework.graph import all_components
from trajkern.io.atomic import FilePath, replacing
from trajkern.models import Recorder
from trajkern.ops.base import Op, exportable
from trajkern.scorer.output import ScorerOutput
from trajkern.scorer.run import score_images
from trajkern.scorer.state import State


class _Graph(nn.Module):
    def __init__(self, recorder: Recorder, state: State, rate: float) -> None:
        super().__init__()
        self.model = recorder.model  # so that its weights are exported as parameters
        detector, head, calibration = _with_exportable_ops(state.detector), state.head, state.calibration
        columns = head.classes if isinstance(head.classes, Tensor) else None  # a graph holds no strings

        def run(images: Tensor) -> dict[str, Tensor]:
            logits, score = score_images(recorder, detector, head, images)
            p_value = calibration.p_value(score)
            out = ScorerOutput(logits, score, p_value, p_value <= p_value.new_tensor(rate), columns)
            fields = {name: getattr(out, name) for name in ("logits", "label", "score", "p_value", "is_ood")}
            return {name: value for name, value in fields.items() if value is not None}

        self._run = run

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self._run(images)


def export_program(recorder: Recorder, state: State, rate: float, example: Tensor) -> ExportedProgram:
    if recorder.perturbations:
        raise ExportError(
            f"{state.detector.name} cannot be exported, as it takes the model's gradient: choose another detector"
        )
    if example.ndim < 2 or not len(example):
        raise ValueError(f"example must be a batch of at least one image, not of shape {tuple(example.shape)}")
    # The tracer takes a batch of one for a constant.
    example = torch.cat(2 * [example[:1].detach()]).to(recorder.device)
    recorder(example)  # finds the model's structure, which needs real tensors
    with torch.no_grad():
        return torch.export.export(
            _Graph(recorder, state, rate), (example,), dynamic_shapes=[{0: Dim.DYNAMIC}], strict=False
        )


def export_onnx(program: ExportedProgram, state: State, path: FilePath) -> None:
    if torch.__version__ < "2.8":
        raise ExportError(f"ONNX export needs torch 2.8 or newer, not {torch.__version__}: upgrade, or use export")
    import_optional("onnxscript", "onnx onnxscript")
    names = program.call_spec.out_spec.context
    onnx = torch.onnx.export(
        program, input_names=["images"], output_names=names, dynamic_shapes=[{0: "batch"}], dynamo=True, verbose=False
    )
    assert onnx is not None
    if state.head.classes is not None:
        onnx.model.metadata_props["classes"] = json.dumps(state.head.classes.tolist(), default=str)
    with replacing(path) as draft:
        onnx.save(draft)


def _with_exportable_ops(detector: Detector) -> Detector:
    ops = [value for part in all_components([detector]) for value in part.state.values() if isinstance(value, Op)]
    return copy.deepcopy(detector, {id(op): exportable(op) for op in ops})
