"""The results of a run, as Markdown or JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field

from benchmarks import triton
from benchmarks.compare import Row
from benchmarks.measure import Serving, StartUp

_SATURATED = 0.9
_UNSTEADY = 0.15


@dataclass
class Report:
    hardware: str
    versions: dict[str, str]
    peer: str
    seed: int
    rounds: int
    seconds: float
    workloads: list[Row] = field(default_factory=list)
    start_up: dict[str, StartUp] = field(default_factory=dict)
    command_seconds: dict[str, float] = field(default_factory=dict)


def as_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=2) + "\n"


def as_markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    sections = [
        f"{report.hardware}. {versions}.",
        "The server has one core and the load generator another. Figures are medians.",
        f"Rounds: {report.rounds}, of about {report.seconds:g} s each. Seed: {report.seed}.",
        *_serving(report),
        _table(
            ["Server", "Start to ready, s", "Resident when idle, MiB"],
            (
                [name, f"{start.seconds_to_ready:.2f}", f"{start.idle_resident_mib:.0f}"]
                for name, start in report.start_up.items()
            ),
        ),
        _table(
            ["Command", "Wall time, s"],
            ([f"`{name}`", f"{seconds:.2f}"] for name, seconds in report.command_seconds.items()),
        ),
        _table(
            ["Workload", "Triton's fastest configuration"],
            (
                [_label(row), str(row.triton_settings)]
                for row in report.workloads
                if row.triton_settings
            ),
        ),
    ]
    return "\n\n".join(filter(None, sections))


def _serving(report: Report) -> list[str]:
    if not report.workloads:
        return []
    legend = f"Each pair is batchyard / {report.peer}, and the ratio is of their rates."
    if report.peer != triton.NAME:
        legend += " onnxruntime is called in a loop, with no network and no batching."
    heads = ["Workload", "Requests/s", "Ratio", "p50, µs", "p99, µs", "CPU, µs/request", "Peak MiB"]
    sections = [legend, _table(heads, map(_cells, report.workloads))]
    if any(_saturated(figures) for row in report.workloads for figures in row.medians.values()):
        sections.append(
            f"† The load generator's core was over {_SATURATED:.0%} busy, so the server may be "
            "able to do more. Compare CPU per request."
        )
    if any(map(_unsteady, report.workloads)):
        sections.append(
            f"‡ One side's rounds differ by over {_UNSTEADY:.0%}. Repeat on a quieter machine."
        )
    return sections


def _cells(row: Row) -> list[str]:
    sides = row.medians.values()
    return [
        _label(row),
        " / ".join(f"{s.requests_per_second:,.0f}{'†' if _saturated(s) else ''}" for s in sides),
        f"{row.ratio:.2f}{'‡' if _unsteady(row) else ''}",
        _pair(side.p50_us for side in sides),
        _pair(side.p99_us for side in sides),
        _pair((side.cpu_us_per_request for side in sides), decimals=1),
        _pair(side.peak_resident_mib for side in sides),
    ]


def _label(row: Row) -> str:
    callers = "one caller" if row.callers == 1 else f"{row.callers} callers"
    return f"{row.title}, {callers}, {row.protocol}"


def _saturated(figures: Serving) -> bool:
    return (figures.generator_busy or 0) > _SATURATED


def _unsteady(row: Row) -> bool:
    sides = ([one.requests_per_second for one in rounds] for rounds in row.rounds.values())
    return any(max(rates) > min(rates) * (1 + _UNSTEADY) for rates in sides)


def _pair(values: Iterable[float | None], decimals: int = 0) -> str:
    return " / ".join("n/a" if value is None else f"{value:,.{decimals}f}" for value in values)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, or nothing if it would have no rows."""
    body = list(rows)
    lines = [heads, ["---"] * len(heads), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
