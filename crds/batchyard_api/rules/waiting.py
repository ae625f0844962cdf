"""Rules for delays, timeouts and priorities."""

from collections.abc import Iterator

from batchyard_api import quantities
from batchyard_api.problems import FieldPath, Problem, show
from batchyard_api.resource import Spec
from batchyard_api.rules.registry import repeats, rule
from batchyard_api.shapes import spell


@rule("batching.maxDelay", "queue.timeout")
def _waiting(spec: Spec) -> Iterator[Problem]:
    timeout = quantities.seconds(spec.queue.timeout)
    if not timeout:
        fix = "write how long callers will wait, such as 60s"
        yield Problem(("spec", "queue", "timeout"), show(spec.queue.timeout), "more than 0", fix)
    batching = spec.batching
    if not batching or not batching.delay_seconds:
        return
    path, found = ("spec", "batching", "maxDelay"), show(batching.max_delay)
    if not batching.merge:
        yield Problem(path, found, "no delay, because with merge: false nothing joins", "remove it")
    elif 0 < timeout <= batching.delay_seconds:
        expected = f"less than queue.timeout ({spec.queue.timeout}), or a lone request times out"
        yield Problem(path, found, expected, "lower maxDelay, or raise queue.timeout")


@rule("batching.maxSize", "batching.merge")
def _preferred_sizes(spec: Spec) -> Iterator[Problem]:
    if not (batching := spec.batching) or not batching.preferred_sizes:
        return
    path, found = ("spec", "batching", "preferredSizes"), spell(batching.preferred_sizes)
    if not batching.merge:
        yield Problem(path, found, "none, because with merge: false nothing joins", "remove them")
    elif max(batching.preferred_sizes) > batching.max_size:
        expected = f"none above maxSize, which is {batching.max_size}"
        yield Problem(path, found, expected, "lower them, or raise maxSize")


@rule("queue.priorityLevels", "queue.levels.*.priority")
def _priorities(spec: Spec) -> Iterator[Problem]:
    queue, at = spec.queue, ("spec", "queue")
    named: list[tuple[FieldPath, int]] = [((*at, "defaultPriority"), queue.default_priority or 1)]
    for index, level in enumerate(queue.levels):
        named.append(((*at, "levels", index, "priority"), level.priority))
        if level.timeout and not quantities.seconds(level.timeout):
            path = (*at, "levels", index, "timeout")
            yield Problem(path, show(level.timeout), "more than 0", "write one such as 60s")
    for field, priority in named:
        if priority > queue.priority_levels:
            expected = f"a level from 1 to priorityLevels, which is {queue.priority_levels}"
            yield Problem(field, str(priority), expected, "lower it, or raise priorityLevels")
    yield from repeats((*at, "levels"), "priority", [str(each.priority) for each in queue.levels])
    demotes = "Demote" in (queue.on_timeout, *(level.on_timeout for level in queue.levels))
    if spec.batching and spec.batching.preserve_order and (queue.priority_levels > 1 or demotes):
        yield Problem(
            ("spec", "batching", "preserveOrder"),
            "true, with priorities or onTimeout: Demote",
            "only one of them, because those exist to change the order",
            "remove preserveOrder, or those",
        )
