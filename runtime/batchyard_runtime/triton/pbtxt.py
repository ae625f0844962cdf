"""Reads a config.pbtxt. Protobuf parses it; a second look finds its lines and repeated keys."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from batchyard_api import datatypes
from batchyard_api.manifests import Document, UnreadableError
from batchyard_api.problems import FieldPath, Problem, closest, listing, printable, show
from batchyard_api.quantities import spell_bytes
from batchyard_runtime.config_json import is_map

Config = Any
"""A ModelConfig, or a message inside one."""

LARGEST_FILE = 2**20
"""The schema is not recursive, so it limits the nesting."""

_SCHEMA = model_config_pb2.ModelConfig.DESCRIPTOR
_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')
# Protobuf puts the place, and often the whole line, in front of what it has to say.
_PREAMBLE = re.compile(r"^\d+:\d+ : (?:'.*': )?", re.DOTALL)


@dataclass
class Parsed(Document):
    """Paths are in the config's own terms, such as ("input", 0, "dims"); a map's has its key."""

    repeats: list[tuple[int, Problem]] = field(default_factory=list)
    """For each map entry that replaces an earlier one, its line and a warning."""

    def states(self, name: str) -> bool:
        """Whether the field is written out. The message itself cannot tell 0 from nothing."""
        return (name,) in self.lines


def empty() -> Parsed:
    return Parsed(model_config_pb2.ModelConfig(), {(): 1})


def read(data: bytes) -> Parsed:
    """Raises an UnreadableError."""
    if len(data) > LARGEST_FILE:
        expected = f"a config of at most {spell_bytes(LARGEST_FILE)}"
        raise UnreadableError(1, Problem((), "a larger file", expected, "shorten it"))
    parsed = empty()
    try:
        # As in Triton, a comment may hold any bytes.
        lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "surrogateescape"))
        text_format.Parse("\n".join(lines), parsed.content)
    except UnicodeDecodeError:
        problem = Problem((), "bytes that are not text", "a config", "save it as UTF-8")
        raise UnreadableError(1, problem) from None
    except text_format.ParseError as error:
        line = min(error.GetLine() or 1, len(lines))
        raise UnreadableError(line, _explain(str(error), lines[line - 1])) from None
    except ValueError as error:  # an enum's number beyond 32 bits, which comes with no line
        raise UnreadableError(1, _explain(str(error), "")) from None
    _index(_block(text_format.Tokenizer(lines), ""), _SCHEMA, (), parsed)
    return parsed


def read_json(text: str) -> Parsed:
    """The form that a request to load a model may carry. Raises an UnreadableError."""
    parsed = empty()
    try:
        if len(text) > LARGEST_FILE:
            raise ValueError(f"it is over {spell_bytes(LARGEST_FILE)}")
        json_format.Parse(text, parsed.content)
        if not {"max_batch_size", "maxBatchSize"}.isdisjoint(json.loads(text)):
            parsed.lines["max_batch_size",] = 1
    except (json_format.ParseError, ValueError, RecursionError) as error:
        found = f"the error: {printable(str(error).partition(chr(10))[0][:300])}"
        problem = Problem((), found, "a model config as JSON", "correct the parameter config")
        raise UnreadableError(1, problem) from None
    return parsed


def word(message: Config, name: str) -> str:
    """The name of an enum field's value, or its number if it has none."""
    number = getattr(message, name)
    value = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def _explain(error: str, line: str) -> Problem:
    said = _PREAMBLE.sub("", error)
    if match := re.fullmatch(r'Message type "(.+)" has no field named "(.*)"\.', said):
        known = list(_SCHEMA.file.pool.FindMessageTypeByName(match[1]).fields_by_name)
        homes = sorted({home for home, name in _fields(_SCHEMA, "") if name == match[2]})
        fix = "remove it"
        if homes:
            fix = f"check the brackets: it belongs in {' or '.join(homes)}"
        elif meant := closest(match[2], known):
            fix = f"did you mean `{meant}`?"
        return Problem((match[2],), "an unknown field", f"one of {listing(known)}", fix)
    if match := re.fullmatch(r'Enum type "(.+)" has no value named (.*)\.', said):
        known = list(_SCHEMA.file.pool.FindEnumTypeByName(match[1]).values_by_name)
        meant = closest(match[2], known)
        if "TYPE_FP32" in known and (datatype := datatypes.meant_by(match[2].strip("\"'"))):
            meant = f"TYPE_{datatype}".replace("BYTES", "STRING")
        fix = f"did you mean `{meant}`?" if meant else "use one of those, with no quotes"
        return Problem((), show(match[2]), f"one of {listing(known)}", fix)
    if match := re.search(r'should not have multiple "(\w+)" fields', said):
        return Problem((match[1],), "this field twice", "it once", "merge them, or remove one")
    if match := re.match(r'Field "(\w+)" is specified along with field "(\w+)"', said):
        return Problem((match[1],), f"it together with {match[2]}", "only one", "remove one")
    fix = "check the brackets, commas and quotes here and just above"
    if "${" in line or "{{" in line:
        fix = "if this is a template, fill it in first"
    found = f"a syntax error ({printable(said[:200])})"
    return Problem((), found, "protobuf's text format", fix)


def _fields(message: Any, home: str) -> Iterator[tuple[str, str]]:
    for each in message.fields:
        yield home or "the top level", each.name
        if each.message_type:
            yield from _fields(each.message_type, home if is_map(each) else each.name)


@dataclass
class _Node:
    name: str
    line: int
    text: str = ""
    children: list["_Node"] = field(default_factory=list)


def _block(tokens: Any, closer: str) -> list[_Node]:
    """The fields up to `closer`, with a node for each item of a list. The text is well formed."""
    nodes = []
    while not tokens.TryConsume(closer):
        line, name = _line(tokens), tokens.ConsumeIdentifier()
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                nodes.append(_value(tokens, _Node(name, _line(tokens))))
                tokens.TryConsume(",")
        else:
            nodes.append(_value(tokens, _Node(name, line)))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return nodes


def _value(tokens: Any, node: _Node) -> _Node:
    if tokens.token.startswith(_QUOTES):
        return replace(node, text=tokens.ConsumeString())
    token = tokens.token
    tokens.NextToken()
    if token in _CLOSERS:
        return replace(node, children=_block(tokens, _CLOSERS[token]))
    return replace(node, text=token)


def _line(tokens: Any) -> int:
    return int(tokens.ParseError("").GetLine())


def _index(nodes: list[_Node], message: Any, path: FieldPath, parsed: Parsed) -> None:
    counts, values = Counter[str](), dict[FieldPath, str]()
    for node in nodes:
        of, at = message.fields_by_name[node.name], (*path, node.name)
        parsed.lines.setdefault(at, node.line)
        if is_map(of):
            parts = {child.name: child for child in node.children}
            at += (parts["key"].text if "key" in parts else "",)
            value = parts.get("value", _Node("value", node.line))
            if at in parsed.lines:
                parsed.repeats.append((node.line, _repeat(at, parsed.lines[at], values[at], value)))
            parsed.lines[at], values[at] = node.line, value.text
            continue
        if of.is_repeated:
            at += (counts[node.name],)
            counts[node.name] += 1
            parsed.lines[at] = node.line
        _index(node.children, of.message_type, at, parsed)


def _repeat(path: FieldPath, first: int, before: str, value: _Node) -> Problem:
    found = f"the key {show(path[-1])} again, which replaces the entry on line {first}"
    if before != value.text:
        found += f" ({show(before)} gives way to {show(value.text)})"
    return Problem(path, found, "each key once", "correct one key, or remove one", warning=True)
