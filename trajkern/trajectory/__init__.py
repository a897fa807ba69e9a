"""The trajectory method on plain tensors: a path of one width, and the model that predicts its next step."""

from trajkern.trajectory.path import project_path, random_projections, unit
from trajkern.trajectory.predictor import fit_surprise

__all__ = ["fit_surprise", "project_path", "random_projections", "unit"]
