"""Checks the states that are to be analysed, and gives each row a class."""

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_depth
from trajkern.core.errors import TooLittleDataError
from trajkern.core.labels import classes_of, columns_of
from trajkern.detectors.framework.chunks import Data, checked_whole
from trajkern.detectors.statistics.moments import ClassMeans


def labelled_states(data: Data) -> tuple[Activations, list[Tensor], Tensor]:
    """Returns the rows, their float32 states, and each row's position among the sorted labels (0 without labels)."""
    acts = checked_whole(data, "the data", ("states",), reader="the analysis")
    if len(acts) < 3:
        raise TooLittleDataError(f"the analysis needs three rows or more, but there are {len(acts)}")
    states = [state.float() for state in acts.states or ()]
    check_depth(len(states))
    if acts.labels is None:
        return acts, states, torch.zeros(len(acts), dtype=torch.int64, device=states[0].device)
    return acts, states, columns_of(acts.labels, classes_of(acts.labels).tolist()).to(states[0].device)


def class_means(rows: Tensor, columns: Tensor) -> Tensor:
    means = ClassMeans(rows.shape[1:], rows.device)
    means.add(rows.double(), columns)
    return means.means.to(rows.dtype)
