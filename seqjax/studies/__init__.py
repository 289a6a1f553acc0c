"""Many runs: `sweep` searches over settings, and `report` compares what they gave."""

from seqjax.studies.plan import SweepConfig
from seqjax.studies.reports import ReportConfig, report
from seqjax.studies.space import Range
from seqjax.studies.sweeps import sweep

__all__ = ["Range", "ReportConfig", "SweepConfig", "report", "sweep"]
