"""Finding out where a step's time and memory go, and why one was not finite."""

from purestep.debug._nonfinite import Finding, explain, load
from purestep.debug._report import Report, report

__all__ = ["Finding", "Report", "explain", "load", "report"]
