"""Compares path probes with the final-state baseline and the paper's two controls, over several seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from trajkern.core.activations import Activations
from trajkern.detectors.framework.batch import check_layout, layout_of
from trajkern.probes.classifier import PathClassifier, check_labels_overlap, fit_classifiers
from trajkern.probes.training import INPUTS

METHODS = ("final", *INPUTS)


class Interval(NamedTuple):
    """Holds a mean over seeds and its uncertainty.

    Attributes:
        mean: The mean of the seeds' values.
        half_width: The half-width of Student's 95% interval, which is NaN for one seed.
    """

    mean: float
    half_width: float

    @classmethod
    def over(cls, values: Sequence[float]) -> "Interval":
        """Summarises the values of several seeds.

        Args:
            values: One value for each seed.

        Returns:
            Their mean and its 95% interval.

        Raises:
            ValueError: There are no values.
        """
        if len(values) < 2:
            return cls(fmean(values), float("nan"))
        from scipy.special import stdtrit  # it is slow to import

        quantile = float(stdtrit(len(values) - 1, 0.975))
        return cls(fmean(values), quantile * stdev(values) / len(values) ** 0.5)

    def __str__(self) -> str:
        """Returns the mean and the half-width in percentage points."""
        return f"{100 * self.mean:+.2f}" + f" ± {100 * self.half_width:.2f}" * (self.half_width >= 0)


@dataclass(frozen=True)
class Comparison:
    """Holds the results of `compare`. It prints as a Markdown table.

    Attributes:
        accuracies: Each seed's accuracy, by test set and then by method.
        classifiers: Each seed's classifier on updates.
    """

    accuracies: dict[str, dict[str, list[float]]]
    classifiers: list[PathClassifier]

    def accuracy(self, method: str, tests: Iterable[str] | None = None) -> list[float]:
        """Averages a method's accuracy over test sets.

        Args:
            method: One of "final", "updates", "states" and "ensemble".
            tests: The names of the test sets. By default all are used.

        Returns:
            The mean for each seed, from 0 to 1.

        Raises:
            KeyError: The method or a test set is unknown.
        """
        chosen = [self.accuracies[test][method] for test in (self.accuracies if tests is None else tests)]
        return [fmean(seed) for seed in zip(*chosen, strict=True)]

    def gain(self, over: str = "final", tests: Iterable[str] | None = None) -> Interval:
        """Measures how much accuracy the probes on updates gain over another method, paired by seed.

        Args:
            over: The other method: "final", "states" or "ensemble".
            tests: The names of the test sets to average over. By default all are used.

        Returns:
            The mean gain. Its interval shows how much the splits matter, and not the draw of the test set.

        Raises:
            KeyError: The method or a test set is unknown.
        """
        tests = None if tests is None else list(tests)
        pairs = zip(self.accuracy("updates", tests), self.accuracy(over, tests), strict=True)
        return Interval.over([ours - theirs for ours, theirs in pairs])

    def __str__(self) -> str:
        header = ["Test set", "Final state", "Path probes", "Gain", "Over the ensemble", "Over state probes"]
        lines = [header, len(header) * ["---"]]
        for test in self.accuracies:
            accuracies = [f"{100 * fmean(self.accuracy(method, [test])):.2f}" for method in ("final", "updates")]
            lines.append([test, *accuracies, *(str(self.gain(m, [test])) for m in ("final", "ensemble", "states"))])
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def compare(
    train: Activations,
    tests: Activations | Mapping[str, Activations],
    val: Activations | None = None,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    progress: bool = True,
) -> Comparison:
    """Fits the path probes and their controls for each seed, and measures them on every test set.

    Args:
        train: `Activations` with features, states and labels.
        tests: One test set with the same fields, or several by name.
        val: The rows on which the mixing is learned. By default they are held out of `train`.
        seeds: The seeds of the splits, which must differ.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The accuracy of every method, test set and seed.

    Raises:
        TypeError: `train` or a test set is not an `Activations`.
        ValueError: There is no test set or seed, a test set does not match `train`, or `PathClassifier.fit` refuses the
            data.

    Examples:
        >>> import torch
        >>> labels = torch.arange(80) % 2
        >>> states = [torch.rand(80, 4), torch.rand(80, 4) + 5 * labels[:, None]]
        >>> acts = Activations(features=states[-1], states=states, labels=labels)
        >>> compare(acts[:60], acts[60:], seeds=[0]).accuracy("updates")
        [1.0]
    """
    tests = {"test": tests} if isinstance(tests, Activations) else tests
    if not isinstance(tests, Mapping) or not all(isinstance(each, Activations) for each in (train, *tests.values())):
        raise TypeError("train must be an Activations, and tests one or a dict of them")
    if not tests or not len(seeds) or len(set(seeds)) < len(seeds):
        raise ValueError(f"compare needs a test set, and seeds that differ: got {len(tests)} and {list(seeds)}")
    for name, test in tests.items():
        check_layout(test, layout_of(train, ("features", "states")))
        if test.labels is None:
            raise ValueError(f"the test set {name} has no labels")
        if train.labels is not None and len(test) and len(train):
            check_labels_overlap(test.labels, train.labels)
    result = Comparison({name: {method: [] for method in METHODS} for name in tests}, [])
    for classifiers in [{inputs: PathClassifier(inputs, seed=seed) for inputs in INPUTS} for seed in seeds]:
        fit_classifiers(list(classifiers.values()), train, val, progress)
        result.classifiers.append(classifiers["updates"])
        for name, test in tests.items():
            result.accuracies[name]["final"].append(classifiers["updates"].accuracy(test, fused=False))
            for inputs, classifier in classifiers.items():
                result.accuracies[name][inputs].append(classifier.accuracy(test))
    return result
