"""Memory and CPU limits of Linux control groups (v1 and v2), as set by containers, systemd and Slurm."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")
# The limit's file, and the key in memory.stat of memory that cannot be reclaimed: v2, then v1.
_MEMORY_FILES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


def read_available_memory(resident_bytes: int) -> list[int]:
    """Return the bytes left under each memory limit of this process, which holds `resident_bytes`."""
    available_bytes = []
    for directory in _find_cgroup_directories("memory"):
        statistics = dict(line.split() for line in _read_lines(directory / "memory.stat"))
        for limit_file, usage_key in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # No such file, or "max" for no limit.
                limit = int((directory / limit_file).read_text())
                available_bytes.append(limit - max(resident_bytes, int(statistics.get(usage_key, 0))))
    return available_bytes


def read_cpu_quotas() -> list[int]:
    """Return each CPU quota of this process, rounded up to whole cores."""
    core_counts = []
    for directory in _find_cgroup_directories("cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No such file, or "max" for no quota.
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    core_counts.append(math.ceil(quota / period))
    return core_counts


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup and of each ancestor, whose limits also apply."""
    cgroup_by_filesystem = {}
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_by_filesystem["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            cgroup_by_filesystem["cgroup"] = PurePosixPath(path)
    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        cgroup = cgroup_by_filesystem.get(filesystem)
        if cgroup is None or (filesystem == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount_fields.split(" ")[3:5]
        # A container may mount its own cgroup as the root of the hierarchy.
        relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
        for ancestor in (relative_path, *relative_path.parents):
            yield Path(mount_point, ancestor)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", errors="surrogateescape").splitlines()
    except OSError:
        return []
