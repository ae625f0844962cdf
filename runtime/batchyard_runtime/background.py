"""Blocking work during a load, while the event loop answers health probes."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(started(work))


def started(work: Callable[[], Result]) -> Future[Result]:
    # Not in an executor, whose threads would hold up the exit until a download is over.
    result = Future[Result]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
