"""The trajectory method on plain tensors: a path of one width, and the model that predicts its next step."""

from trajkern.ops.paths import PathProjector, project_path, unit
from trajkern.trajectory.predictor import fit_surprise
from trajkern.trajectory.projections import random_projections

__all__ = ["PathProjector", "fit_surprise", "project_path", "random_projections", "unit"]
