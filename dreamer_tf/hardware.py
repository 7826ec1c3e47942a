"""Detects the processor's features, the memory and a GPU, without importing TensorFlow."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

LIBRARY_BYTES = 1.1e9  # About what a run with a very small model takes.


@functools.cache
def cpu_features() -> frozenset[str]:
    """Returns the processor's instruction sets as Linux names them (`avx2`), or else none."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return frozenset(next((line.split()[2:] for line in lines if line.startswith("flags")), []))


def memory_bytes(root: Path = Path("/")) -> int:
    """Returns the physical memory, or a container's or cluster job's limit if less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the memory limits of this process's cgroup and those above it, in either version."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        file = "memory.limit_in_bytes" if controller else "memory.max"
        for level in (group, *group.parents):
            path = root / "sys/fs/cgroup" / controller / level / file
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def has_nvidia_card() -> bool:
    """Whether an NVIDIA GPU is there, usable or not."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    # A card without a driver shows only on the bus: NVIDIA's vendor id, in the display class.
    return any(
        (device / "vendor").read_text().strip() == "0x10de"
        and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
