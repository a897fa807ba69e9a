"""The monitor's delays, false alarms and speed on a trained ResNet-20's scores, beside crepes' martingales.

    python bench/monitoring.py DATA --cache CACHE [--parts delays distinct rates frames speed]

`default` is fitted on 5,000 of CIFAR-10's training images, and ID is 1,000 of its test images. Long streams and their
calibration sets are drawn from those with replacement. So they are exactly independent, but repeat themselves as no
real stream does. The part `distinct` shows each image at most once. `frames` imposes a correlation on the draws.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from backbones import IMAGENET_MOMENTS
from crepes import martingales
from PIL import Image, ImageFilter
from safetensors.torch import load_file
from scipy.signal import lfilter
from scipy.special import ndtr
from tables import print_table

import trajkern
from trajkern.io.storage import write_tensors

sys.path.append(str(Path(__file__).parents[1] / "tests/scorer"))
from resnet20 import ResNet20

Pools = dict[str, np.ndarray]

EVERY = 100_000
CALIBRATION, QUIET, CHANGED = 200, 2000, 2000
CHANGES = [
    *[("far", share) for share in (1, 0.2, 0.05)],
    *[("CIFAR-100", share) for share in (1, 0.2)],
    *[(name, 1) for name in ("blur 1", "blur 0.5", "noise 8", "noise 4")],
]


def score_pools(data: Path, cache: Path) -> Pools:
    """Blur is Gaussian, with its radius in pixels. Noise is Gaussian, with its deviation in grey levels of 255."""
    if (path := cache / "resnet20-monitor-scores.safetensors").exists():
        return {name: scores.double().numpy() for name, scores in load_file(path).items()}

    def read(name: str) -> list[Image.Image]:
        return [
            Image.fromarray(each).convert("RGB").resize((32, 32)) for each in np.load(data / f"{name}.npz")["images"]
        ]

    def batches(images: list[Image.Image] | np.ndarray) -> tuple[torch.Tensor, ...]:
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
        return ((pixels - IMAGENET_MOMENTS[0]) / IMAGENET_MOMENTS[1]).split(50)

    model, test = ResNet20().eval(), read("cifar10_test")
    model.load_state_dict(load_file(data / "cifar10_resnet20.safetensors"))
    labels = torch.from_numpy(np.load(data / "cifar10_train.npz")["labels"]).split(50)
    scorer = trajkern.Scorer(model).fit(list(zip(batches(read("cifar10_train")), labels, strict=True)))
    noise = np.random.default_rng(0).normal(size=(len(test), 32, 32, 3))
    sets = {"ID": test, "CIFAR-100": read("cifar100_test")}
    sets["far"] = [*read("mnist_test"), *read("fashion_mnist_test"), *read("textures32_test")]
    sets |= {f"blur {radius}": [each.filter(ImageFilter.GaussianBlur(radius)) for each in test] for radius in (0.5, 1)}
    sets |= {f"noise {size}": (np.stack(test) + size * noise).round().clip(0, 255).astype(np.uint8) for size in (4, 8)}
    write_tensors(path, {name: torch.cat([scorer(x).score for x in batches(images)]) for name, images in sets.items()})
    return score_pools(data, cache)


def monitor_of(calibration: np.ndarray, every: float = EVERY, **settings: int) -> trajkern.Monitor:
    """Returns a monitor of a scorer that has these calibration scores, as they are its largest logits."""

    def rows(scores: np.ndarray) -> list[trajkern.Activations]:
        logits = torch.tensor(np.c_[scores, scores - 1]).float()
        return [trajkern.Activations(torch.randn(len(scores), 8), logits=logits)]

    scorer = trajkern.Scorer(None, "mls", fit_head=False).fit(rows(np.zeros(50)), rows(calibration))
    return trajkern.Monitor(scorer, every, **settings)


def mixed(ordinary: np.ndarray, other: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    return np.where(random.random(len(ordinary)) < share, other, ordinary)


def with_shiryaev_roberts(p_values: np.ndarray) -> int:
    wealth = np.r_[1, martingales.SimpleJumper().apply(p_values)]
    return int(np.r_[wealth[1:] * np.cumsum(1 / wealth[:-1]) >= EVERY, True].argmax())


def restarted(martingale: martingales.Martingale) -> Callable[[np.ndarray], int]:
    """A martingale that starts afresh for each stream of L inputs keeps the bound with a threshold of EVERY / L."""
    return lambda p_values: martingale.apply(p_values, c=EVERY / (QUIET + CHANGED))


PEERS = {
    "SimpleJumper": restarted(martingales.SimpleJumper()),
    "SleeperStayer": restarted(martingales.SleeperStayer()),
    "SleeperDrifter": restarted(martingales.SleeperDrifter()),
    "SimpleJumper in Shiryaev–Roberts": with_shiryaev_roberts,
}


def first_alarms(calibration: np.ndarray, stream: np.ndarray, seed: int) -> tuple[trajkern.MonitorStatus, list[int]]:
    """Returns the monitor's status, and where it and each peer first alarmed, or the stream's length."""
    status = monitor_of(calibration, seed=seed).update({"score": stream})
    p_values = martingales.semi_online_p_values(-np.r_[calibration, stream], seed)[len(calibration) :]
    return status, [status.alarm_at if status.alarm else len(stream), *(peer(p_values) for peer in PEERS.values())]


def median_delay(alarms: np.ndarray, quiet: int, changed: int) -> str:
    """Streams with an alarm before the change are left out."""
    delay = np.median(np.where(alarms < quiet + changed, alarms - quiet + 1, np.inf)[alarms >= quiet])
    return f"{delay:,.0f}" if delay < np.inf else f"over {changed:,}"


def delays(pools: Pools, trials: int) -> None:
    lines, random, known = [], np.random.default_rng(0), pools["ID"]
    for name, share in CHANGES:
        results = []
        for seed in range(trials):
            changed = mixed(random.choice(known, CHANGED), random.choice(pools[name], CHANGED), share, random)
            stream = np.r_[random.choice(known, QUIET), changed]
            results.append(first_alarms(random.choice(known, CALIBRATION), stream, seed))
        found = [status for status, _ in results if status.alarm and status.alarm_at >= QUIET]
        flagged = share * (pools[name] < np.quantile(known, 0.05)).mean() + (1 - share) * 0.05
        medians = [median_delay(column, QUIET, CHANGED) for column in np.array([each for _, each in results]).T]
        error, estimate = np.median([(abs(each.since - QUIET), each.ood_share) for each in found] or [(np.nan,) * 2], 0)
        lines.append([f"{share:.0%} {name}", f"{flagged:.0%}", *medians, f"{error:.0f}", f"{estimate:.2f}"])
    header = ["Change", "Flagged at 5%", "Monitor", *PEERS, "Error of since", "ood_share"]
    print_table(f"Median delay in inputs, over {trials} streams", header, lines)
    draws = (random.choice(known, CALIBRATION + QUIET + CHANGED) for _ in range(6 * trials))
    alarms = np.array([first_alarms(*np.split(each, [CALIBRATION]), seed)[1] for seed, each in enumerate(draws)])
    title = f"False alarms in {len(alarms)} unchanged streams; {len(alarms) * (QUIET + CHANGED) / EVERY} are allowed"
    print_table(title, ["Monitor", *PEERS], [(alarms < QUIET + CHANGED).sum(0)])


def distinct(pools: Pools, trials: int) -> None:
    random, known, lines = np.random.default_rng(1), pools["ID"], []
    splits = [(200, 400), (100, 0), (600, 0)]
    for name, share in CHANGES:
        lines.append([f"{share:.0%} {name}"])
        for size, quiet in splits:
            alarms = []
            for seed in range(5 * trials):
                before, after = np.split(random.permutation(len(known)), [size + quiet])
                other = pools[name][after] if name[:4] in ("blur", "nois") else random.permutation(pools[name])[after]
                stream = np.r_[known[before[size:]], mixed(known[after], other, share, random)][: quiet + 400]
                status = monitor_of(known[before[:size]], seed=seed).update({"score": stream})
                alarms.append(status.alarm_at if status.alarm else len(stream))
            lines[-1].append(median_delay(np.array(alarms), quiet, 400))
    header = ["Change", *(f"{size} to calibrate, {quiet} unchanged" for size, quiet in splits)]
    print_table(f"Median delay with no image repeated, over {5 * trials} streams", header, lines)


def count_alarms(monitor: trajkern.Monitor, scores: np.ndarray) -> int:
    """Resets after each alarm, and then shows again the inputs that followed it, so that none goes unwatched."""
    alarms, start = 0, 0
    while start < len(scores):
        batch = scores[start : start + 10_000]
        status, start = monitor.update({"score": batch}), start + len(batch)
        if status.alarm:
            alarms, start = alarms + 1, start - (status.inputs - 1 - status.alarm_at)
            monitor.reset()
    return alarms


def rates(pools: Pools, trials: int) -> None:
    random, known, lines = np.random.default_rng(2), pools["ID"], []
    for size, every, streams, length in [(100, 1000, 500, 2000), (100, EVERY, 2000, 2000), (100, EVERY, 1, 10**7)]:
        monitors = (monitor_of(random.choice(known, size), every, seed=seed) for seed in range(streams))
        alarms = sum(count_alarms(monitor, random.choice(known, length)) for monitor in monitors)
        lines.append([size, f"{every:,}", f"{streams:,} of {length:,}", f"{streams * length // every:,}", alarms])
    print_table("False alarms", ["Calibration", "false_alarm_every", "Streams", "Allowed", "Raised"], lines)


def frames(pools: Pools, trials: int) -> None:
    random, known, lines = np.random.default_rng(3), np.sort(pools["ID"]), []
    for stride, length in [(1, 10**5), (10, 10**7), (20, 10**7), (30, 10**7), (50, 10**7)]:
        levels = ndtr(lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], random.normal(size=length)))
        monitor = monitor_of(random.choice(known, CALIBRATION), stride=stride)
        alarms = count_alarms(monitor, known[(levels * len(known)).astype(int)])
        lines.append([stride, f"{0.9**stride:.2f}", f"{alarms * EVERY / length:.2f}"])
    header = ["stride", "Correlation at that distance", "False alarms in 100,000"]
    print_table("Frames with a correlation of 0.9", header, lines)


def speed(pools: Pools, trials: int) -> None:
    scores, lines = torch.from_numpy(np.random.default_rng(4).normal(size=10**7)).float(), []
    calibration = np.random.default_rng(5).normal(size=CALIBRATION)

    def microseconds(monitor: trajkern.Monitor, stream: torch.Tensor, batch: int) -> float:
        outputs = [trajkern.ScorerOutput(None, each, each, each, None) for each in stream.split(batch)]
        start = time.perf_counter()
        for output in outputs:
            monitor.update(output)
        assert not monitor.status.alarm  # which would leave less to do
        return (time.perf_counter() - start) / len(stream) * 1e6

    for batch, count in (1, 20_000), (32, 200_000):
        lines.append([f"Monitor, batch {batch}", microseconds(monitor_of(calibration, 1e12), scores[:count], batch)])
    monitor = monitor_of(calibration, 1e12)
    millions = [microseconds(monitor, million, 1000) for million in scores.split(10**6)]
    lines += [
        [f"Monitor, batch 1,000, {name} million", millions[index]] for index, name in [(0, "first"), (9, "tenth")]
    ]
    for count in 10_000, 100_000:
        start = time.perf_counter()
        martingales.SimpleJumper().apply(martingales.semi_online_p_values(scores[:count].numpy()))
        lines.append([f"crepes, {count:,} at once", (time.perf_counter() - start) / count * 1e6])
    print_table("Time for each input", ["", "µs"], lines)


def main() -> None:
    parts = {part.__name__: part for part in (delays, distinct, rates, frames, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    warnings.simplefilter("ignore", trajkern.errors.CalibrationWarning)  # the fit's calibration set is not used
    options.cache.mkdir(parents=True, exist_ok=True)
    pools = score_pools(options.data, options.cache)
    for name in options.parts:
        parts[name](pools, options.trials)


if __name__ == "__main__":
    main()
