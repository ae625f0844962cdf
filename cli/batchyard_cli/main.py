"""The command's options. What a command needs is imported when it runs, so that --help is quick."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from batchyard_api import __version__, quantities
from batchyard_runtime.settings import Device, Settings, Storage

app = typer.Typer(
    help="Serve ONNX models with dynamic batching, to Triton's clients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


Paths = Annotated[
    list[Path],
    Argument(
        metavar="PATH...",
        help="Manifests, folders of them, or - for standard input.",
        exists=True,
        allow_dash=True,
    ),
]
Recursive = Annotated[bool, Option("--recursive", "-R", help="Also read the folders in folders.")]
Mounts = Annotated[
    list[str] | None,
    Option(
        "--mount",
        metavar="VOLUME=FOLDER",
        help="Where a volume's files are, as in pvc://models=./models. Repeatable.",
    ),
]
CacheDir = Annotated[
    Path | None, Option(file_okay=False, help="Where downloads go. By default, the user's cache.")
]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"batchyard {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def validate(
    paths: Paths,
    config_only: Annotated[
        bool, Option("--config-only", help="Skip the checks against model files.")
    ] = False,
    output: Annotated[Output, Option("--output", "-o", help="The report's form.")] = Output.TEXT,
    recursive: Recursive = False,
    mount: Mounts = None,
    cache_dir: CacheDir = None,
) -> None:
    """Check manifests as the cluster would, and against their model files.

    Exits with 0 if all are valid, 1 if any is not, and 2 for a wrong command line.
    """
    from batchyard_cli import validation

    storage = _storage(mount, cache_dir)
    report = validation.validate(
        paths, recursive=recursive, storage=None if config_only else storage
    )
    typer.echo(report.as_json() if output is Output.JSON else report.as_text())
    raise typer.Exit(0 if report.valid else 1)


@app.command()
def serve(
    paths: Paths,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = Settings.host,
    http_port: Annotated[int, Option(min=0, max=65535)] = Settings.http_port,
    grpc_port: Annotated[int, Option(min=0, max=65535)] = Settings.grpc_port,
    metrics_port: Annotated[int, Option(min=0, max=65535)] = Settings.metrics_port,
    device: Annotated[
        Device | None,
        Option(
            help="By default a model with spec.gpu needs CUDA, and any other uses the CPU. "
            "auto takes CUDA if it starts, and says what it chose."
        ),
    ] = None,
    max_request_bytes: Annotated[
        str,
        Option(
            "--max-request-bytes",
            "--http-max-input-size",
            metavar="SIZE",
            help="The largest HTTP or gRPC request, also once decompressed.",
        ),
    ] = f"{Settings.max_request_bytes // 2**20}Mi",
    max_json_depth: Annotated[
        int, Option(min=4, max=500, help="How deeply a request's JSON may nest.")
    ] = Settings.max_json_depth,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long to go on answering after SIGTERM, while not ready.")
    ] = Settings.drain_seconds,
    exit_timeout_secs: Annotated[
        float, Option(min=0, help="How long to wait after that for requests that were taken.")
    ] = Settings.exit_timeout,
    max_connection_age: Annotated[
        float,
        Option(
            min=0, max=86400, help="Seconds until a caller is asked to connect again; 0 is never."
        ),
    ] = Settings.max_connection_age,
    termination_log: Annotated[
        Path | None, Option(help="A file that gets the reason if the server cannot start.")
    ] = None,
    recursive: Recursive = False,
    mount: Mounts = None,
    cache_dir: CacheDir = None,
) -> None:
    """Serve manifests over HTTP and gRPC in one process, with no cluster."""
    settings = Settings(
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        device=device,
        storage=_storage(mount, cache_dir),
        max_request_bytes=_size(max_request_bytes),
        max_json_depth=max_json_depth,
        drain_seconds=drain_seconds,
        exit_timeout=exit_timeout_secs,
        max_connection_age=max_connection_age,
    )
    from batchyard_cli import serving

    serving.serve(paths, settings, recursive=recursive, termination_log=termination_log)


def _storage(mounts: list[str] | None, cache: Path | None) -> Storage:
    folders = {}
    for mount in mounts or []:
        match = re.fullmatch(r"((?:pvc|configmap)://[^/=]+)/?=(.+)", mount)
        if not match:
            fault = f"{mount!r} is not pvc://CLAIM=FOLDER or configmap://NAME=FOLDER"
            raise typer.BadParameter(fault, param_hint="--mount")
        folders[match[1]] = Path(match[2])
    return Storage(cache, folders)


def _size(text: str) -> int:
    try:
        if 1 <= (size := int(quantities.amount(text))) < 2**31:
            return size
    except ValueError:
        pass
    fault = f"{text!r} is not a size below 2Gi, such as 64Mi"
    raise typer.BadParameter(fault, param_hint="--max-request-bytes")
