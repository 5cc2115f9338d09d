"""Keeps torch's threads within a container's CPU quota.

torch starts a thread for each physical core, even where it may use only a few. The threads then stall each other.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def cpu_quota(root: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """How many cores' worth of time the process may use: the least that its group, or one above it, allows."""
    group = Path()
    with suppress(OSError):
        _, _, rest = membership.read_text().partition("0::/")  # the line for version 2 of cgroups
        group = Path(rest.partition("\n")[0])
    return min(_quota_of(root / each) for each in (group, *group.parents))


def _quota_of(root: Path) -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # versions 2 and 1 of cgroups
        with suppress(OSError, ValueError):  # no such file, or "max"
            time, period = map(int, " ".join((root / name).read_text() for name in names).split())
            return time / period if time > 0 else math.inf
    return math.inf


def keep_threads_within(cores: float) -> None:
    is_chosen = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    if not is_chosen and torch.get_num_threads() > max(1, cores):
        torch.set_num_threads(max(1, int(cores)))
