"""A `Monitor` tells when a stream of inputs has changed."""

from trajkern.monitor.monitor import Monitor
from trajkern.monitor.status import MonitorStatus

__all__ = ["Monitor", "MonitorStatus"]
