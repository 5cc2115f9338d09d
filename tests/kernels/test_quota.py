import math

import pytest
import torch

from gemma3n.kernels.cpu import quota


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "25000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 0.5),
    ],
)
def test_the_quota_is_read_from_either_version_of_cgroups(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert quota.cpu_quota(tmp_path) == cores


def test_the_tightest_quota_of_the_groups_above_the_process_counts(tmp_path):
    for group, limit in {"a": 300, "a/b": 200, "a/b/c": "max", "other": 100}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "cpu.max").write_text(f"{limit} 100\n")
    (tmp_path / "membership").write_text("1:name=systemd:/other\n0::/a/b/c\n")
    assert quota.cpu_quota(tmp_path, tmp_path / "membership") == 2


@pytest.mark.parametrize(
    ("cores", "variable", "expected"), [(2.5, "", [2]), (0.5, "", [1]), (32, "", []), (math.inf, "", []), (2, "16", [])]
)
def test_threads_are_only_lowered_and_only_unasked(monkeypatch, cores, variable, expected):
    counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    quota.keep_threads_within(cores)
    assert counts == expected
