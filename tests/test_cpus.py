import os

import pytest

from llamaroll import _cpus

V1 = "sys/fs/cgroup/cpu"


@pytest.mark.parametrize(
    ("files", "cores", "threads"),
    [
        ({}, 6, 4),
        ({"sys/devices/cpu_atom/cpus": "2-3,6-7"}, 6, 2),
        ({"sys/devices/cpu_atom/cpus": "0-7"}, 6, 4),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 6, 4),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1, 1),
        ({"sys/fs/cgroup/a/cpu.max": "200000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 2, 2),
        ({f"{V1}/cpu.cfs_quota_us": "300000", f"{V1}/cpu.cfs_period_us": "100000"}, 3, 3),
        ({f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 6, 4),
    ],
)
def test_the_counts_follow_affinity_siblings_and_quota(tmp_path, monkeypatch, files, cores, threads):
    siblings = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)
    }
    for name, text in (files | siblings | {"proc/self/cgroup": "2:cpu,cpuacct:/docker/1\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_cpus, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert (_cpus.cores(), _cpus.threads()) == (cores, threads)


@pytest.mark.parametrize(("answer", "threads"), [("8\n12\n", 8), ("6\n", 6)], ids=["Apple silicon", "Intel"])
def test_a_mac_counts_its_performance_cores(monkeypatch, tmp_path, answer, threads):
    monkeypatch.setattr(_cpus.sys, "platform", "darwin")
    monkeypatch.setattr(_cpus, "_ROOT", tmp_path)
    monkeypatch.setattr(_cpus, "run", lambda *words: answer)
    assert _cpus.threads() == threads
