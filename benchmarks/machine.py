"""Cores, and what Linux knows about the processes on them."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.errors import BenchmarkError

_CORES = sorted(os.sched_getaffinity(0)) if platform.system() == "Linux" else []


def require_two_cores() -> None:
    if len(_CORES) < 2:
        raise BenchmarkError("Linux and two cores are needed: one serves, one generates the load.")


@contextmanager
def on_server_core() -> Iterator[None]:
    """Pin this thread, and for good every process that it starts meanwhile."""
    yield from _pinned(_CORES[-1])


@contextmanager
def on_generator_core() -> Iterator[None]:
    yield from _pinned(_CORES[0])


def cpu_seconds(root: int) -> float:
    """User and system time of a process and its workers."""
    ticks = sum(int(stat[11]) + int(stat[12]) for _, stat in _processes(root))
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_mib(root: int, *, peak: bool = False) -> float:
    key = "VmHWM" if peak else "VmRSS"
    sizes = (_field(folder / "status", key) for folder, _ in _processes(root))
    return sum(int(size.removesuffix(" kB")) for size in sizes if size) / 1024


def describe() -> str:
    processor = _field(Path("/proc/cpuinfo"), "model name") or platform.machine()
    return f"{processor}, {len(_CORES)} cores, Linux {platform.release()}"


def _pinned(core: int) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _processes(root: int) -> Iterator[tuple[Path, list[str]]]:
    """`root` and its descendants: each one's folder, and its `stat` after the command's name."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It ended while we were looking.
            stat = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
            found[int(folder.name)] = folder, stat
    level = {root} & found.keys()
    while level:
        yield from map(found.__getitem__, level)
        level = {pid for pid, (_, stat) in found.items() if int(stat[1]) in level}


def _field(path: Path, key: str) -> str | None:
    found = re.search(rf"^{key}\s*:\s*(.*)$", path.read_text(), re.MULTILINE)
    return found[1] if found else None
