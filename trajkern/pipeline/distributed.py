"""Fits one detector on the shares of several processes, each of which ends with the whole result."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial, reduce
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.cautions import caution
from trajkern.core.errors import CalibrationWarning, DistributedFitError, TooLittleDataError
from trajkern.core.seeds import SeedStream
from trajkern.detectors import Detector, Fitting
from trajkern.detectors.framework.batch import check_layout, layout_of
from trajkern.detectors.framework.fit_state import compacted, fields_of
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, val_rows
from trajkern.detectors.framework.learner import Learner, check_label_types
from trajkern.input_checks import InputProfiler
from trajkern.io.store import ActivationStore
from trajkern.models import Recorder
from trajkern.pipeline.assumptions import (
    PASS_VAL,
    warn_of_augmentation,
    warn_of_dependence,
    warn_of_overlap,
    warn_of_trained_model,
)
from trajkern.pipeline.conclude import check_will_predict, conclude
from trajkern.pipeline.head import FitHead, HeadChooser
from trajkern.pipeline.head_statistics import HeadStatistics
from trajkern.pipeline.leaks import notable_share, share_learned
from trajkern.pipeline.origins import ExplanationData, RowOrigins
from trajkern.pipeline.processes import Processes
from trajkern.pipeline.promise import Promise, check_sample_count, samples_needed
from trajkern.pipeline.record import Recording
from trajkern.pipeline.report import FitReport
from trajkern.pipeline.split import MORE_TRAIN, Splits, calibration_rows, most_calibration_rows, warn_of_lone_classes
from trajkern.pipeline.state import Fit, check_can_go_on, extra_fields
from trajkern.splitting.held_rows import HeldRows, labels_of
from trajkern.splitting.overlap import Overlap
from trajkern.splitting.reference import Reference
from trajkern.splitting.update import LateHoldOut, dealt

_SAMPLE_ROWS = 16
_FEWEST_VAL_ROWS = 2


class _Start(NamedTuple):
    """This is what a process learns from its first rows, and what one with an empty share takes from another."""

    sample: Activations
    layers: list[str] | None
    head: tuple[Tensor, Tensor] | None


def check_agreement(processes: Processes, settings: Mapping[str, Any]) -> None:
    """Refuses to go on unless every process has the same value of each setting."""
    first, *others = processes.gather(settings)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if first[name] != other[name]), None):
            raise DistributedFitError(
                f"processes 0 and {rank} differ in {name}, which is {first[name]} and {other[name]}: "
                "give every process the same model and settings"
            )


def run_distributed(
    processes: Processes,
    recorder: Recorder,
    recipe: Detector,
    train: Iterable[Any],
    val: Iterable[Any] | None,
    rate: float,
    fit_head: FitHead,
    seed: int,
    progress: bool,
    profiler: InputProfiler,
    promise: Promise,
) -> tuple[Fit, list[str] | None]:
    """Returns the fit on all shares and the recorded blocks, as if the shares had been one stream in rank order."""
    check_can_go_on(recipe, fit_head, "be fitted by several processes")
    random = np.random.default_rng((seed, SeedStream.DISTRIBUTED_SPLIT))  # every process draws alike
    origins, device = RowOrigins(recipe), recorder.scoring_device
    chooser = HeadChooser(fit_head, seed, progress, closed_form=True)
    most = most_calibration_rows(rate, promise, recipe.makes_heat_maps)
    progress = progress and processes.rank == 0
    with closing(Recording(recorder, recipe, states=False, names=origins.has_bank, progress=progress)) as recording:
        chunks = recording.read(train, "train", profiler, may_be_empty=True)
        first = list(islice(chunks, 1))
        start = _agreed_start(processes, recorder, first)
        check_will_predict(promise, fit_head, start.sample)
        local, _ = _new_learner(recipe, start, seed, recorder)
        compact = partial(compacted, local.root, also=extra_fields(local.root, fit_head, promise))

        # Pool val, and divide it as one process would.
        own_val = () if val is None else recording.read(val, "val", profiler, may_be_empty=True)
        pooled = _pooled_val(processes, map(compact, own_val), 4 * most, seed)
        splits = Splits(rate, "val" in local.root.inputs, seed, promise)
        overlap = None
        if pooled is not None:
            splits.divide_val(ActivationStore([pooled]))
            overlap = pooled.features is not None and Overlap([Activations(pooled.features)], len(pooled))

        # Learn this share, less its part of the rows that are held out.
        needs = pooled is None, "val" in local.root.inputs and not splits.val
        capacity = needs[0] * most + needs[1] * MAX_VAL_ROWS
        hold_out = LateHoldOut(capacity, (seed, SeedStream.DISTRIBUTED_SPLIT, processes.rank + 1))

        def learn(rest: Iterable[Activations]) -> None:
            for rows in rest:
                for collector in (chooser, origins, local):
                    collector.add(rows)
                if overlap:
                    overlap.add(Activations(rows.features, labels=rows.labels))

        for chunk in processes.in_step(chain(first, chunks)):
            learn(hold_out.add(chunk))
        counts = processes.gather(hold_out.label_counts)
        firsts = np.cumsum([0, *(each.total() for each in counts)]).tolist()
        total = firsts[-1]
        classes = len(set().union(*counts))
        sizes = [calibration_rows(total, rate, promise, classes) * needs[0]]
        sizes.append(min(MAX_VAL_ROWS, val_rows(total - sizes[0])) * needs[1])
        before, after = (round(sum(sizes) * row / total) for row in firsts[processes.rank : processes.rank + 2])
        # A class is learned by the first process that has it, so the others may hold out their only row of it.
        learn(hold_out.finish(after - before, reduce(Counter.__or__, counts[: processes.rank], Counter())))

    # Merge, in rank order.
    learner, fitting = _new_learner(recipe, start, seed, recorder)
    for state in processes.gather(local.state()):
        learner.merge(state)
    statistics = HeadStatistics(with_moments=fit_head is not False)
    for saved in processes.gather(chooser.statistics.state_dict()):
        statistics.merge(HeadStatistics.from_state_dict(saved, device))
    chooser = HeadChooser(fit_head, seed, progress, closed_form=True, statistics=statistics)
    chooser.announces = processes.rank == 0
    evidence = ExplanationData({})
    for part, position in zip(processes.gather(origins.finish(recording.names, [])), firsts, strict=False):
        evidence = evidence.joined(part, position)

    held_by_rank = _gathered_held(processes, hold_out, compact, random)
    from_train = _divided(held_by_rank, needs, sizes, rate, promise, random) if capacity else []
    calibration = HeldRows.of(from_train[:1] if needs[0] else list(splits.calibration), total)
    standardising = from_train[1:] if needs[1] else splits.val
    held = calibration, HeldRows.of(standardising, total) if standardising else None
    fit = conclude(recorder, learner, fitting, chooser, fit_head, start.sample, held, evidence, total, promise)

    # Say why the rate may not hold.
    has_head = start.sample.logits is not None
    leaked = share_learned(fit.detector, [calibration.rows], len(calibration.rows), fitting.rows)
    if pooled is None:
        if has_head and (fit.head.fitted is None or chooser.model_predicts_labels):
            warn_of_trained_model(rate)
        warn_of_lone_classes(statistics.agreement.label_counts, rate)
        _warn_of_shared_rows(leaked or _share_in_common(held_by_rank), rate)
    else:
        shares = processes.gather(overlap.share() if overlap and first else 0)
        warn_of_overlap(max(leaked, *shares), rate)
    warn_of_dependence([calibration.rows], len(calibration.rows), promise)
    warn_of_augmentation(train, () if val is None and pooled is not None else val, rate)

    left_out = splits.duplicates_left_out + sum(processes.gather(hold_out.left_out))
    fitted_rows = fitting.rows if recipe.reads_all_of_train else 0
    val_count = sum(map(len, standardising))
    report = FitReport(fitted_rows, val_count, pooled is not None, left_out, has_head, processes=processes.count)
    return fit._replace(report=report), start.layers


def _agreed_start(processes: Processes, recorder: Recorder, first: list[Activations]) -> _Start:
    own = None
    if first:
        sample = first[0][np.arange(min(_SAMPLE_ROWS, len(first[0])))].to("cpu")  # a view would be sent whole
        head = recorder.head
        own = _Start(sample, recorder.layers, head and (head[0].cpu(), head[1].cpu()))
    if not (starts := [start for start in processes.gather(own) if start is not None]):
        raise ValueError("train is empty in every process")
    for other in starts[1:]:
        check_label_types(labels_of(starts[0].sample), labels_of(other.sample))
        check_layout(other.sample, layout_of(starts[0].sample, fields_of(starts[0].sample)))
    return starts[0]


def _new_learner(recipe: Detector, start: _Start, seed: int, recorder: Recorder) -> tuple[Learner[Detector], Fitting]:
    head = start.head and (start.head[0].to(recorder.scoring_device), start.head[1].to(recorder.scoring_device))
    fitting = Fitting(head, None, seed, False, device=recorder.scoring_device)
    return Learner(recipe, None, start.sample, fitting), fitting


def _pooled_val(processes: Processes, chunks: Iterator[Activations], most: int, seed: int) -> Activations | None:
    """Returns about `most` at most of all processes' rows. One that several processes were given counts once."""
    own = ActivationStore(processes.in_step(chunks))
    if not (total := sum(processes.gather(own.rows))):
        return None
    random = np.random.default_rng((seed, SeedStream.KEPT_ROWS))  # equal shares keep equal rows
    kept = [HeldRows(chunk, 1, 0).thinned(most / total, random).rows for chunk in own]
    parts: list[Activations] = []
    for rows in (Activations.concatenate(share) for share in processes.gather(kept) if sum(map(len, share))):
        parts.append(rows[~Reference(parts).matches(rows, exactly=True)[0]] if parts else rows)
    return Activations.concatenate(parts)


def _gathered_held(
    processes: Processes,
    hold_out: LateHoldOut,
    compact: Callable[[Activations], Activations],
    random: np.random.Generator,
) -> list[Activations]:
    """Returns the rows that each process held out. If one had too few distinct rows, all are thinned to match."""
    own = compact(hold_out.held) if hold_out.held is not None and len(hold_out.held) else None
    parts = [HeldRows(rows, reached, 0) for rows, reached in processes.gather((own, hold_out.reached)) if rows]
    least = min((part.share for part in parts), default=1)
    return [rows for part in parts if len(rows := part.thinned(least, random).rows)]


def _divided(
    held: list[Activations],
    needs: tuple[bool, bool],
    sizes: list[int],
    rate: float,
    promise: Promise,
    random: np.random.Generator,
) -> list[Activations]:
    """Returns the rows for calibration and those for the detector, in about the proportion of `sizes`."""
    count = sum(map(len, held))
    needed = samples_needed(rate, promise.confidence)
    calibrating = sizes[0] and min(count, max(needed, round(count * sizes[0] / sum(sizes))))
    if needs[0]:
        check_sample_count(min(calibrating, sizes[0]), rate, MORE_TRAIN, promise)
    if needs[1] and count - calibrating < _FEWEST_VAL_ROWS:
        raise TooLittleDataError(f"too few rows can be held out to fit this detector on: pass more, or {PASS_VAL}")
    return dealt(Activations.concatenate(held), [calibrating, count - calibrating], random)


def _share_in_common(held: list[Activations]) -> float:
    """Returns the share of the later processes' held rows that duplicate those of earlier ones, if it is notable."""
    copies = sum(int(Reference(held[:rank]).matches(rows)[0].sum()) for rank, rows in enumerate(held) if rank)
    return notable_share(copies, sum(map(len, held[1:])))


def _warn_of_shared_rows(share: float, rate: float) -> None:
    if share:
        caution(
            f"at least {share:.0%} of the calibration samples have a duplicate in another process's share, so false "
            f"alarms may exceed {100 * rate:g}%. Give each process its own images, videos or sources, or {PASS_VAL}",
            CalibrationWarning,
        )
