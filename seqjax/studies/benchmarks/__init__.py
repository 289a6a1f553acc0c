"""Showing benchmarks: the tables of one, and files side by side in a table and a plot."""

from seqjax.studies.benchmarks.comparison import Benchmarks
from seqjax.studies.benchmarks.printing import print_tables

__all__ = ["Benchmarks", "print_tables"]
