import asyncio

from batchyard_operator.workqueue import WorkQueue


def run(handle, keys: list[str], calls: int) -> list[str]:
    """The keys handed to `handle(queue, key, calls so far)`, once there are `calls` and no more."""
    seen: list[str] = []

    async def main() -> None:
        queue = WorkQueue(first_delay=0.01, longest_delay=0.04)

        async def record(key: str):
            seen.append(key)
            return await handle(queue, key, len(seen))

        for key in keys:
            queue.add(key)
        workers = [asyncio.create_task(queue.work(record)) for _ in range(3)]
        for _ in range(500):
            await asyncio.sleep(0.01)
            if len(seen) >= calls:
                break
        await asyncio.sleep(0.1)
        for worker in workers:
            worker.cancel()

    asyncio.run(main())
    return seen


def test_news_during_a_reconcile_brings_one_more_and_never_two_at_once():
    busy, overlaps = set(), []

    async def handle(queue, key, call):
        overlaps.append(key in busy)
        busy.add(key)
        for _ in range(5 if call == 1 else 0):
            queue.add(key)
            await asyncio.sleep(0.001)
        busy.discard(key)

    assert run(handle, ["a", "a", "b"], 3) == ["a", "b", "a"]
    assert not any(overlaps)


def test_failures_back_off_up_to_a_limit_and_a_success_resets_it(caplog):
    async def handle(queue, key, call):
        if call == 5:
            return 0.01
        if call < 7:
            raise ConnectionError("down") if call % 2 else KeyError("bug")
        return None

    assert len(run(handle, ["a"], 7)) == 7
    assert [record.args[-1] for record in caplog.records] == [0.01, 0.02, 0.04, 0.04, 0.01]


def test_a_failure_that_causes_news_still_waits():
    times = []

    async def handle(queue, key, call):
        times.append(asyncio.get_running_loop().time())
        if call < 4:
            queue.add(key)
            raise ConnectionError("refused, in other words each time")

    run(handle, ["a"], 4)
    assert times[-1] - times[0] > 0.06
