"""Memory limits and CPU quotas, from a mock cgroup file system."""

import psutil
import pytest

import palate
from palate.utils import cgroups, parallel
from palate.utils.memory import require_memory

V2_FILES = {
    "job/memory.max": "2000000000",
    "job/memory.stat": "anon 1900000000\nfile 5",
    "job/cpu.max": "50000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
V1_FILES = {
    "job/memory.limit_in_bytes": "2000000000",
    "job/memory.stat": "total_rss 1900000000",
    "job/cpu.cfs_quota_us": "50000",
    "job/cpu.cfs_period_us": "100000",
    "job/step/memory.limit_in_bytes": "9223372036854771712",
    "job/step/cpu.cfs_quota_us": "-1",
    "job/step/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("membership", "root", "filesystem", "files"),
    [
        ("0::/job/step", "/", "cgroup2 cgroup2 rw", V2_FILES),
        ("4:cpu,memory:/job/step\n0::/", "/", "cgroup cgroup rw,cpu,memory", V1_FILES),
        ("4:cpu,memory:/container/job/step", "/container", "cgroup cgroup rw,cpu,memory", V1_FILES),
    ],
)
def test_limits_of_an_ancestor_cgroup_apply(tmp_path, monkeypatch, membership, root, filesystem, files):
    (tmp_path / "job/step").mkdir(parents=True)
    mount = f"36 27 0:32 {root} {tmp_path} rw shared:9 - {filesystem}"
    for name, content in (files | {"cgroup": membership, "mountinfo": mount}).items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(parallel, "_get_cpu_quotas", cgroups.read_cpu_quotas)
    assert parallel.count_usable_cores() == 1
    with pytest.raises(palate.PalateError, match=r"0\.[01] GB is free"):
        require_memory(3e8, "This fit", "Lower it.")


def test_memory_check_works_without_swap_statistics(monkeypatch):
    def raise_counter_error():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", raise_counter_error)
    with pytest.raises(palate.PalateError, match="GB is free"):
        require_memory(1e15, "This fit", "Lower it.")
