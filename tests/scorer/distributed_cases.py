"""What each process of test_distributed_fit.py does. As a script, it forks them, or is one of torchrun's."""

import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from blobs import PROBES, BlobNet, blobs

from trajkern import Scorer


def shares(count, *, named=False):
    """They are uneven, and only the last has class 7. With three, the middle one is empty."""
    return [blobs(range(5), 310, 0, named=named), *(count - 2) * [[]], blobs([4, 7, 0], 95, 1, named=named)]


def val_shares(count):
    return [[], *(count - 2) * [blobs([7], 10, 2)], blobs([0, 1, 2, 3, 4, 7], 110, 3)]


def raising():
    yield from blobs(range(5), 30, 4)
    raise OSError("the disk is gone")


def dying():
    yield from blobs(range(5), 30, 4)
    os._exit(0)


def endless():
    while True:
        yield from blobs(range(5), 2048, time.time_ns() % 10**9)


def outcome(scorer, train, val=None):
    """Returns the scorer and its warnings, or the error and whether the scores stayed."""
    before = scorer(PROBES).score if scorer._state else None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scorer.fit(train, val, distributed=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}", before is None or torch.equal(before, scorer(PROBES).score)
    return scorer, [str(warning.message) for warning in caught]


def outcomes(rank, count):
    is_last, own = rank == count - 1, shares(count)[rank]
    fitted = Scorer(BlobNet(False), "knn").fit(blobs(range(5), 100, 5))
    yield "val", outcome(Scorer(BlobNet(False)), own, val_shares(count)[rank])
    yield "same val", outcome(Scorer(BlobNet(), "knn+msp"), own, val_shares(count)[-1])
    yield "no val", outcome(Scorer(BlobNet(False)), shares(count, named=True)[rank])
    yield "promise", outcome(Scorer(BlobNet(False), "knn", 0.3, confidence=0.8, per_class=True), own)
    yield "other promise", outcome(Scorer(BlobNet(False), per_class=is_last), own)
    yield "same train", outcome(Scorer(BlobNet(False), "mdspp"), shares(count)[0])
    yield "weights", outcome(Scorer(BlobNet(seed=int(is_last))), own)
    yield "settings", outcome(Scorer(BlobNet(), k=1 + is_last), own)
    yield "labels", outcome(Scorer(BlobNet()), shares(count, named=is_last)[rank])
    yield "empty", outcome(Scorer(BlobNet()), [])
    yield "mlp", outcome(Scorer(BlobNet(), "trajectory"), own)
    yield "raises", outcome(fitted, raising() if is_last else endless())
    assert dist.all_reduce(torch.ones(1)) is None  # the user's group still works
    yield "dies", outcome(fitted, dying() if is_last else endless())


def run(rank, count, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
    for name, result in outcomes(rank, count):
        (folder / f"{name}-{rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    torch.set_num_threads(1)
    root = Path(sys.argv[1])
    if "RANK" in os.environ:
        rank = int(os.environ["RANK"])
        Scorer(BlobNet(False)).fit(shares(2)[rank], val_shares(2)[rank], distributed=True).save(root / str(rank))
        sys.exit()
    Scorer(BlobNet()).fit(
        blobs(range(5), 100, 5), blobs(range(5), 50, 6)
    )  # imports what is imported late, once for all
    for count in map(int, sys.argv[2:]):
        (folder := root / str(count)).mkdir()
        context = torch.multiprocessing.get_context("fork")
        workers = [context.Process(target=run, args=(rank, count, folder), daemon=True) for rank in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(120)
        assert all(worker.exitcode == 0 for worker in workers)
