"""What Triton refuses in dynamic_batching and sequence_batching."""

from collections.abc import Iterator

from batchyard_api.problems import FieldPath, Problem, count, show
from batchyard_api.shapes import spell
from batchyard_runtime.triton import pbtxt, tensors
from batchyard_runtime.triton.pbtxt import Config

_PAIRS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_ID_TYPES = ("UINT32", "INT32", "UINT64", "INT64", "BYTES")


def check(config: Config) -> Iterator[Problem]:
    yield from _dynamic(config)
    yield from _sequence(config)
    stateful = config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    if config.response_cache.enable and stateful:
        found = "a cache with sequence_batching or decoupled"
        yield Problem(("response_cache",), found, "one answer for each input", "remove the cache")


def demotes(policy: Config) -> bool:
    delays = pbtxt.word(policy, "timeout_action") == "DELAY"
    return delays and bool(policy.default_timeout_microseconds)


def _preferred(path: FieldPath, sizes: list[int], most: int) -> Iterator[Problem]:
    if not all(1 <= size <= most for size in sizes):
        expected = f"sizes from 1 to max_batch_size, which is {most}"
        fix = "change them, or raise max_batch_size"
        yield Problem((*path, "preferred_batch_size"), spell(sizes), expected, fix)


def _dynamic(config: Config) -> Iterator[Problem]:
    batching, path = config.dynamic_batching, ("dynamic_batching",)
    yield from _preferred(path, batching.preferred_batch_size, config.max_batch_size)
    named: list[tuple[FieldPath, int]] = [
        (("default_priority_level",), batching.default_priority_level),
        *((("priority_queue_policy", str(n)), n) for n in sorted(batching.priority_queue_policy)),
    ]
    for field, level in named if batching.priority_levels else ():
        if not 1 <= level <= batching.priority_levels:
            expected = f"a level from 1 to priority_levels, which is {batching.priority_levels}"
            yield Problem((*path, *field), str(level), expected, "write one; 1 runs first")
    policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
    if batching.preserve_ordering and (batching.priority_levels > 1 or any(map(demotes, policies))):
        other = "priority_levels" if batching.priority_levels > 1 else "timeout_action: DELAY"
        expected = "only one of them, because that exists to change the order"
        yield Problem((*path, "preserve_ordering"), f"true, with {other}", expected, "remove one")


def _sequence(config: Config) -> Iterator[Problem]:
    batching, path = config.sequence_batching, ("sequence_batching",)
    sizes = batching.oldest.preferred_batch_size
    yield from _preferred((*path, "oldest"), sizes, config.max_batch_size)
    if not 0 <= (share := batching.direct.minimum_slot_utilization) <= 1:
        at = (*path, "direct", "minimum_slot_utilization")
        yield Problem(at, f"{share:g}", "a share from 0 to 1", "write one such as 0.5")
    names, kinds = {""}, set[str]()
    for index, each in enumerate(batching.control_input):
        where: FieldPath = (*path, "control_input", index)
        if each.name in names:
            expected = "a name that no other control_input has"
            yield Problem((*where, "name"), show(each.name), expected, "give it its own")
        names.add(each.name)
        for place, control in enumerate(each.control):
            if (kind := pbtxt.word(control, "kind")) in kinds:
                found = f"{kind} again"
                yield Problem((*where, "control", place), found, "each kind once", "remove one")
            kinds.add(kind)
            yield from _control((*where, "control", place), control, kind)


def _control(path: FieldPath, control: Config, kind: str) -> Iterator[Problem]:
    pairs = [values for name in _PAIRS if (values := getattr(control, name))]
    if kind == "CONTROL_SEQUENCE_CORRID":
        if pairs or tensors.datatype(control) not in _ID_TYPES:
            found = f"{kind} of {pbtxt.word(control, 'data_type')}{', with values' * bool(pairs)}"
            expected = "only a data_type: an integer of 32 or 64 bits, or TYPE_STRING"
            yield Problem(path, found, expected, "write data_type: TYPE_UINT64")
    elif list(map(len, pairs)) != [2]:
        found = f"{kind} with {count(sum(map(len, pairs)), 'value')}"
        expected = f"two values, in one of {', '.join(_PAIRS)}"
        yield Problem(path, found, expected, "write int32_false_true: [0, 1]")
