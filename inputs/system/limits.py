"""The memory and cores that this process may use.

Containers and Slurm limit them through cgroups, while the kernel goes on reporting the whole machine's.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")


def memory_limit() -> int:
    """Bytes, for this process and all others in its cgroup."""
    machine = _counters(PROC / "meminfo")["MemTotal:"] * 1024
    return min([machine, *(limit for limit, _ in _memory_of_cgroups())])


def available_memory() -> int:
    """Bytes that can still be allocated. Cached files don't count as used, since the kernel can drop them."""
    machine = _counters(PROC / "meminfo")["MemAvailable:"] * 1024
    return min([machine, *(limit - used for limit, used in _memory_of_cgroups())])


def cpu_count() -> int:
    """The cores that this process may run on, or fewer if a quota allows less of their time."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _cpu_quotas())])


def boot_id() -> str:
    """It differs between machines, and changes when one starts again."""
    return _read(PROC / "sys/kernel/random/boot_id") or os.uname().nodename


def _memory_of_cgroups() -> Iterator[tuple[int, int]]:
    """Each limit, with the bytes that are used of it."""
    for folder in _cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),  # cgroup v2
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
        ):
            limit = _read(folder / limit_file)
            if limit.isdecimal():
                counters = _counters(folder / "memory.stat")
                cached = sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield int(limit), int(_read(folder / usage_file) or 0) - cached


def _cpu_quotas() -> Iterator[float]:
    """In cores. Without a quota, v2 says "max" and v1 says -1."""
    for folder in _cgroups("cpu"):
        v1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or v1
        if quota.isdecimal():
            yield int(quota) / int(period)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, since a limit on any of them applies."""
    paths = {}
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in _read(PROC / "self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind not in paths or (kind == "cgroup" and controller not in options):
            continue
        # A container's mount shows only the part of the hierarchy below `root`.
        below = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
        yield from (mount_point / level for level in (below, *below.parents))


def _counters(file: Path) -> dict[str, int]:
    lines = map(str.split, _read(file).splitlines())
    return {name: int(value) for name, value, *_ in lines}


def _read(file: Path) -> str:
    """Which files there are depends on the version of cgroups, and on the controllers that are turned on."""
    return file.read_text(errors="replace").strip() if os.access(file, os.R_OK) else ""
