"""Names the independent random streams that come from one seed."""

from enum import IntEnum

Seed = int | tuple[int, ...]
"""This is a seed by itself, or together with the `SeedStream` that it is used for."""


class SeedStream(IntEnum):
    """What a generator seeded with `(seed, stream)` is for, so that two uses of one seed do not draw alike.

    Changing a value changes results. A new stream takes the next free number.
    """

    VAL_FROM_TRAIN = 1
    SURPRISE_SAMPLE = 2
    HEAD_SAMPLE = 3
    VAL_FROM_CALIBRATION = 4
    CALIBRATION_FROM_TRAIN = 5
    NNGUIDE_SAMPLE = 6
    RANKING_HALVES = 7
    # The probes share two numbers with the streams above, as they did when their results were released.
    PROBE_FUSION_SPLIT = 6
    PROBE_SELECTION_SPLIT = 7
    PROBE_BOOTSTRAP = 8
    CONTINUITY_SAMPLE = 9
    CONTINUITY_SPLIT = 10
    STUDY_SPLIT = 11
    KEPT_ROWS = 12
    UPDATE = 13
    DISTRIBUTED_SPLIT = 14
    MONITOR = 15
    PATCH_SAMPLE = 17
    ACTSUB_SAMPLE = 21
    FOURIER_FEATURES = 22
    WEIPER_HEADS = 23
