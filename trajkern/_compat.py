"""Keeps the import paths and names of earlier releases working."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

_OPS = ("knn", "mahalanobis", "surprise")


def _into(package: str, names: str, out_of: str = "") -> dict[str, str]:
    return {f"{out_of}.{name}".lstrip("."): f"{package}.{name}" for name in names.split()}


# Each old module, and the module that it became. Paths leave out the leading "trajkern.".
MODULES = {
    **_into("core", "activations errors forking labels metrics optional plotting progress"),
    **_into("io", "atomic checksums storage tables tensor_file"),
    "data.budget": "data.batches",
    "models.optional": "core.optional",
    "models.borrow": "models.hooks",
    "scorer.linear": "probes.logistic",
    # detectors
    **_into("core", "checks sampling", "detectors"),
    **_into("detectors.framework", "batch chunks fitting fusion registry serialise standardise", "detectors"),
    **_into("detectors.statistics", "gaussians head moments shortfall", "detectors"),
    **_into("detectors.methods", "adascale ats default geometry gram klm knn logits mahalanobis", "detectors"),
    **_into("detectors.methods", "maps nnguide odin shaping she softmax surprise tempscale vim xmds", "detectors"),
    "detectors.base": "detectors.framework.detector",
    "detectors.part": "detectors.framework.component",
    # scorer and tuning
    **_into("pipeline", "calibration head", "scorer"),
    "detectors.spool": "io.store",
    "scorer.fit": "pipeline.run",
    "scorer.shelf": "pipeline.record",
    "scorer.splits": "pipeline.split",
    "scorer.witness": "pipeline.origins",
    "tuning.candidates": "pipeline.candidates",
    # ops
    "ops.exportable": "ops.base",
    "ops.folding": "ops.surprise.folding",
    "ops.whitening": "ops.mahalanobis.whitening",
    # study
    **_into("study.config", "digests leaks presets problems spec splits toml", "study"),
    **_into("study.running", "cache environment evaluation plan stages summaries", "study"),
    **_into("study.report", "figures results", "study"),
    "study.entries": "study.config.detectors",
    "study.subjects": "study.config.models",
    "study.station": "study.running.model_runner",
    "study.team": "study.running.processes",
}

# Each class or function that has a new name, or that its module no longer has, and where it is now.
NAMES = {
    "detectors.sampling.HoldOut": "splitting.hold_out.HoldOut",
    "detectors.part.Part": "detectors.framework.component.Component",
    "detectors.part.PartType": "detectors.framework.component.ComponentType",
    "detectors.part.walk": "detectors.framework.graph.all_components",
    "detectors.part.height": "detectors.framework.graph.dependency_depth",
    "detectors.part.share": "detectors.framework.graph.deduplicate",
    "detectors.part.KINDS": "detectors.framework.component_base.KINDS",
    "detectors.part.CPU": "detectors.framework.fitting.CPU",
    "detectors.serialise.MAX_PARTS": "detectors.framework.serialise.MAX_COMPONENTS",
    "detectors.fitting.fit_parts": "detectors.framework.fitter.fit_components",
    "detectors.base.ComparesClasses": "detectors.methods.softmax.ComparesClasses",
    **_into("detectors.framework.detector_base", "readings_of fit_together fit_each score_together", "detectors.base"),
    # scorer and tuning
    "detectors.spool.Spool": "io.store.ActivationStore",
    "scorer.run.recorder_for": "pipeline.record.recorder_for",
    "scorer.witness.Evidence": "pipeline.origins.ExplanationData",
    "scorer.witness.part_of": "pipeline.origins.find_component",
    "tuning.candidates.contenders": "pipeline.select.fitted_candidates",
    # models and probes
    "activations.from_array": "core.tensors.from_array",
    "ops.inputs.as_tensor": "core.tensors.as_dense_tensor",
    "models.borrow.borrowed": "models.hooks.eval_with_hooks",
    "models.pooling.choose_pooling": "models.layout.choose_pooling",
    "models.readings.TowardsConfidence": "models.readings.OdinPerturbation",
    "models.readings.TrivialPixels": "models.readings.AdaScalePerturbation",
    "cli.console.complain": "cli.console.print_notice",
    "data.files.respelt": "data.files.match_spelling",
    "data.files.check_apart": "data.files.check_disjoint",
    "probes.classifier.check_labels_meet": "probes.classifier.check_labels_overlap",
    "probes.training.Training": "probes.training.ProbeTrainer",
    # ops
    **{f"ops.custom.{op}": f"ops.{op}.op.custom_op" for op in ("mahalanobis", "surprise")},
    "ops.custom.knn": "ops.knn.bank.custom_op",
    "ops.knn.KnnBank": "ops.knn.bank.KnnBank",
    "ops.mahalanobis.Mahalanobis": "ops.mahalanobis.op.Mahalanobis",
    "ops.surprise.Surprise": "ops.surprise.op.Surprise",
    # study
    **_into("study.running.main", "Outcome dry_run run", "study.running"),
    **_into("study.report.page", "best_detectors write_report", "study.report"),
    "study.entries.Entry": "study.config.detectors.StudyDetector",
    "study.entries.entries_of": "study.config.detectors.study_detectors",
    "study.evaluation.tuned": "study.running.evaluation.tune_detectors",
    "study.evaluation.tested": "study.running.evaluation.evaluate_detectors",
    "study.subjects.probe_images": "study.config.models.sample_images",
    "study.leaks.doubts_about": "study.config.leaks.check_splits",
    "study.station.Station": "study.running.model_runner.ModelRunner",
    "study.subjects.Subject": "study.config.models.StudyModel",
    "study.team.Team": "study.running.processes.ProcessGroup",
    "study.team.assembled": "study.running.processes.open_process_group",
}

# These are looked up on first use, since they may need an extension that was not built.
LAZY_NAMES = {
    **{f"ops.{end}.{op}": f"ops.{op}.{end}.pack" for op in _OPS for end in ("cpu", "cuda")},
    **{f"ops.reference.{op}": f"ops.{op}.twin.pack" for op in _OPS},
    **_into("ops.knn.index", "KnnIndex build_index head_size", "ops.knn_index"),
}


def moved_from(module: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` that finds the module's entries in `LAZY_NAMES`."""

    def find(name: str) -> Any:
        if not (new := LAZY_NAMES.get(f"{module.removeprefix('trajkern.')}.{name}")):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _value(new)

    return find


def install(*, study: bool = False) -> None:
    """Makes the old paths point to today's modules. The study needs optional packages, so it installs its own."""
    for old, new in MODULES.items():
        if old.startswith("study.") == study:
            sys.modules[f"trajkern.{old}"] = _module(new)
            _define(old, _module(new))
    for old, new in NAMES.items():
        if old.startswith("study.") == study:
            _define(old, _value(new))
    for old in () if study else ("ops.reference", "ops.knn_index"):
        module = sys.modules[f"trajkern.{old}"] = module_from_spec(ModuleSpec(f"trajkern.{old}", None))
        vars(module)["__getattr__"] = moved_from(module.__name__)
        _define(old, module)
    if study:  # `dry_run` returns a plan, two of whose fields have new names
        plan = _module("study.running.plan").Plan
        plan.subjects, plan.entries = property(lambda self: self.models), property(lambda self: self.detectors)


def _value(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(_module(module), name)


def _module(path: str) -> ModuleType:
    return import_module(f"trajkern.{path}".rstrip("."))


def _define(path: str, value: object) -> None:
    module, _, name = path.rpartition(".")
    setattr(_module(module), name, value)
