"""Time batchyard beside Triton, or beside plain onnxruntime, and print the tables."""

import argparse
import fnmatch
import platform
import shutil
import signal
import sys
from pathlib import Path

import onnxruntime

from benchmarks import h2load, machine, report, workloads
from benchmarks.compare import Comparison
from benchmarks.errors import BenchmarkError

_START_UP = "start-up"
_COMMANDS = "commands"


def main() -> None:
    options = _parse_arguments()
    # Unwind as for Ctrl-C, so that no server is left running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        machine.require_two_cores()
        with machine.on_generator_core():
            results = _run(options)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(report.as_markdown(results))
    if options.json:
        options.json.write_text(report.as_json(results))


def _run(options: argparse.Namespace) -> report.Report:
    comparison = Comparison(options.batchyard, options.triton, options.rounds, options.seconds)
    everything = workloads.build(options.seed)
    mlp = everything[0].model
    tools = {
        "onnxruntime": onnxruntime.__version__,
        "Python": platform.python_version(),
        "h2load": h2load.version(),
    }
    results = report.Report(
        hardware=machine.describe(),
        versions=comparison.versions(mlp) | tools,
        peer=comparison.peer,
        seed=options.seed,
        rounds=options.rounds,
        seconds=options.seconds,
    )
    for workload in everything:
        if workload.name in options.only:
            print(f"{workload.name}: ", end="", file=sys.stderr, flush=True)
            row = comparison.serving(workload)
            print(f"{row.ratio:.2f} times {comparison.peer}'s rate", file=sys.stderr)
            results.workloads.append(row)
    if _START_UP in options.only:
        results.start_up = comparison.start_up(mlp)
    if _COMMANDS in options.only:
        results.command_seconds = comparison.commands(mlp)
    return results


def _parse_arguments() -> argparse.Namespace:
    names = [*(workload.name for workload in workloads.build(0)), _START_UP, _COMMANDS]

    def matching(pattern: str) -> list[str]:
        if found := fnmatch.filter(names, pattern):
            return found
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(names)}")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--triton", type=_program, metavar="PATH", help="a tritonserver with the ONNX backend")
    add(
        "--batchyard",
        type=_program,
        metavar="PATH",
        default=str(Path(sys.executable).with_name("batchyard")),
        help="the command to time (default: the one beside this Python)",
    )
    add(
        "--only",
        type=matching,
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"names, or patterns such as 'mlp-*', out of: {', '.join(names)}",
    )
    add("--rounds", type=int, default=3, help="turns for each server (default: %(default)s)")
    add("--seconds", type=float, default=1.5, help="length of a turn (default: %(default)s)")
    add("--seed", type=int, default=0, help="for weights and inputs (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures of every round here")
    options = parser.parse_args()
    if options.rounds < 1 or options.seed < 0 or not 0.1 <= options.seconds <= 20:
        parser.error("expected --rounds of 1 or more, --seed of 0 or more, --seconds of 0.1 to 20")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    options.only = {name for found in options.only or [names] for name in found}
    return options


def _program(path: str) -> str:
    if found := shutil.which(path):
        return found
    raise argparse.ArgumentTypeError(f"{path} is not an executable file")


if __name__ == "__main__":
    main()
