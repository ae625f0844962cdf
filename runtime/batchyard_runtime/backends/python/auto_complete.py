"""Lets a model.py complete its own Triton config."""

import asyncio
import json
from pathlib import Path
from typing import Any

from batchyard_api.problems import Problem
from batchyard_runtime import background
from batchyard_runtime.backends.python import outline
from batchyard_runtime.backends.python.process import Process
from batchyard_runtime.backends.python.wire import Code, Setup
from batchyard_runtime.errors import LoadError
from batchyard_runtime.storage import URI

Config = dict[str, Any]

_SECONDS = 300


def complete(model_file: Path, folder: Path, config: Config) -> Config | None:
    """`config` after the model's auto_complete_config; None if it has none.

    Blocks while the model's code runs, in a process of its own. Raises a LoadError.
    """
    if not outline.may_complete_config(model_file):
        return None
    setup = Setup(str(model_file.absolute()), str(folder.absolute()), config=json.dumps(config))
    # On a thread, because the caller's may have an event loop already; a daemon, for Ctrl-C.
    work = _run(config.get("name") or folder.name, setup)
    text = background.started(lambda: asyncio.run(work)).result()
    return None if text is None else dict(json.loads(text))


async def _run(name: str, setup: Setup) -> str | None:
    def asked(ticket: int, question: str, *_: object) -> None:
        # A file may make its metrics as it is imported. Nobody reads these.
        fault = int(Code.UNAVAILABLE), "no model is served yet: make calls in execute"
        process.reply(ticket, fault if question == "call" else None, 0)

    process = Process(name, {"asked": asked, "measured": lambda *_: None}, lambda _: None)
    try:
        return await asyncio.wait_for(process.start(setup, instances=1), _SECONDS)
    except TimeoutError:
        found = f"that importing the model and its auto_complete_config took over {_SECONDS} s"
        fix = "move slow work to initialize"
        raise LoadError(Problem(URI, found, "a completed config", fix)) from None
    finally:
        await process.stop(0)
