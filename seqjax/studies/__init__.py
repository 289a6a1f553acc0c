"""Many runs: `sweep` searches over settings, and `report` compares what they gave."""

from seqjax.studies.dry_run import list_trials
from seqjax.studies.plan import SweepConfig
from seqjax.studies.reports import ReportConfig, report
from seqjax.studies.space import Range
from seqjax.studies.sweeps import sweep

__all__ = ["Range", "ReportConfig", "SweepConfig", "list_trials", "report", "sweep"]
