"""Decides which requests run in each step, and what the cache keeps for them. Start at scheduler.py.

This is bookkeeping only. It knows no tensor and no model, and sees the cache through `SequenceCache`.
"""

from .plan import Observers, Results, StepPlan, Work
from .request import Base, Lane, Request, SelfExtend, Sequence
from .scheduler import MAX_RUNNING, Scheduler

__all__ = [
    "MAX_RUNNING",
    "Base",
    "Lane",
    "Observers",
    "Request",
    "Results",
    "Scheduler",
    "SelfExtend",
    "Sequence",
    "StepPlan",
    "Work",
]
