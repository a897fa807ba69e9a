"""This package holds the detectors, a family to a file. Importing a file here registers its detectors."""

from trajkern.detectors.methods import (  # noqa: F401
    adascale,
    ats,
    closed_form,
    default,
    geometry,
    gram,
    klm,
    knn,
    logits,
    mahalanobis,
    nnguide,
    odin,
    patches,
    shaping,
    she,
    surprise,
    tempscale,
    vim,
    xmds,
)
