"""`batchyard serve`: from paths to a running server, and from its failure to a message."""

import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

from batchyard_cli import validation
from batchyard_runtime.settings import Settings

# Kubernetes keeps the last 4,096 bytes of a termination log; the first ones matter more.
_LONGEST_REASON = 4000


def serve(
    paths: list[Path], settings: Settings, *, recursive: bool, termination_log: Path | None
) -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("batchyard_runtime").setLevel(logging.INFO)
    report = validation.admit(paths, recursive=recursive)
    validation.refuse_twins(
        report,
        lambda model: (model.model_name, model.spec.version),
        ("spec", "modelName"),
        "give one another modelName or version",
    )
    if not report.valid:
        _fail(report.as_text(), termination_log)

    for warning in report.warnings:
        print(warning.as_text("warning"), file=sys.stderr)

    # NumPy's BLAS would start a thread for each core of the host, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from batchyard_runtime import server
    from batchyard_runtime.model import Model

    try:
        server.run([Model(each.model, each.file.parent) for each in report.admitted], settings)
    except server.StartError as error:
        _fail(str(error), termination_log)
    _exit(0)


def _fail(reason: str, termination_log: Path | None) -> NoReturn:
    print(reason, file=sys.stderr)
    if termination_log:
        termination_log.write_text(
            reason.encode()[:_LONGEST_REASON].decode(errors="ignore"), "utf-8"
        )
    _exit(1)


def _exit(code: int) -> NoReturn:
    # A thread that is still inside ONNX Runtime would abort the interpreter's own shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
