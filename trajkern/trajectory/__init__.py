"""This package brings the states of a network to a path of one width, and trains the predictor of its next step.

Examples:
    >>> import torch
    >>> states = [torch.randn(64, width) for width in (8, 8, 16)]
    >>> paths = project_path(states, random_projections([8, 8, 16], max_width=4, seed=0), unit_states=True)
    >>> paths.shape
    torch.Size([64, 3, 4])
    >>> unit(torch.tensor([3.0, 4.0]))
    tensor([0.6000, 0.8000])
"""

from trajkern.ops.paths import PathProjector, project_path, unit
from trajkern.trajectory.predictor import fit_surprise
from trajkern.trajectory.projections import random_projections

__all__ = ["PathProjector", "fit_surprise", "project_path", "random_projections", "unit"]
