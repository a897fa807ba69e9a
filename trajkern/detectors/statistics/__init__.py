"""This package holds the statistics of in-distribution data that several detectors share.

A running statistic (`RowMean`, `ClassMeans`, `ClassMoments`, `BankRows`) is a value with these methods:

- `add(rows)` takes in more rows. A statistic by class takes their class numbers too.
- `merge(other)` takes in all that another statistic of the same type was given, and leaves that one unchanged.
- `finish()` returns the result so far. More rows can be added afterwards, and do not change that result.
- `state_dict()` returns a copy of it as plain data on the CPU, which `load_state_dict` checks and loads.

However the rows are split and merged, the result is that of adding them all, up to rounding.
The components here (`Gaussians`, `FeatureBank`, `Transitions` and others) feed these values and store their results.
"""

from trajkern.detectors.statistics.bank import FeatureBank
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.detectors.statistics.head import FeatureMean
from trajkern.detectors.statistics.routes import Transitions

__all__ = ["FeatureBank", "FeatureMean", "Gaussians", "Transitions"]
