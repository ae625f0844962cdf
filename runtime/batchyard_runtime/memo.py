"""Work is done once per distinct request header, not once per request; this is what remembers."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_MOST_ENTRIES = 2048


class Memo(dict[Key, Value]):
    """A dict that callers cannot grow without end. Reading costs no more than a dict's `get`."""

    def keep(self, key: Key, value: Value) -> Value:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
