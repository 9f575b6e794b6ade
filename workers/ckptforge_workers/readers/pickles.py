"""Reads pickles as data. Nothing that a pickle names is imported or called.

Python's own unpickler trusts the sizes and nesting that a pickle claims, so even a subclass can be made to exhaust
memory or the C stack. This one checks each before use.
"""

import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """What a call would have been given. `name` is that of the class or function."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)  # of a dict subclass
    elements: list[Any] = field(default_factory=list)  # of a list or set subclass

    def __repr__(self) -> str:
        return f"<{self.name[:100]}>"


class PickleEnded(ValueError):
    """The data stopped before the pickle did."""


Builders = Mapping[str, Callable[..., Any]]
_FAULTS = (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError, struct.error)


def unpickle(
    data: bytes, where: str, builders: Builders, persistent: Callable[[Any], Any], start: int = 0
) -> tuple[Any, int]:
    """Return the object and the offset after it.

    A call to a name in `builders` goes to that function of ours; any other becomes a `Stub`.
    """
    limits.require_within(len(data) - start, limits.PICKLE_BYTES, f"The size of the pickle in {where}")
    machine = _Machine(data, start, where, builders, persistent)
    try:
        return machine.run(), machine.position
    except _FAULTS as error:
        message = f"{where} is damaged: its pickle makes no sense at byte {machine.position:,}. Copy it again."
        raise ConversionError("corrupt_checkpoint", message) from error


class _Machine:
    def __init__(
        self, data: bytes, start: int, where: str, builders: Builders, persistent: Callable[[Any], Any]
    ) -> None:
        self.data, self.position, self.where = data, start, where
        self.builders, self.persistent = builders, persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        for _ in range(limits.PICKLE_OBJECTS):
            if self.position >= len(self.data):
                raise PickleEnded
            opcode = self.data[self.position]
            self.position += 1
            if opcode == _STOP:
                return self.stack.pop()
            _ACTIONS[opcode](self)
        message = f"The pickle in {self.where} has over {limits.PICKLE_OBJECTS:,} instructions."
        raise ConversionError("limit_exceeded", message)

    def take(self, count: int) -> bytes:
        start = self.position
        if not 0 <= count <= len(self.data) - start:
            raise PickleEnded
        self.position += count
        return self.data[start : start + count]

    def number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), "little", signed=signed)

    def line(self) -> str:
        return self.take(self.data.find(b"\n", self.position) + 1 - self.position)[:-1].decode()

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def mark(self) -> None:
        self.outer_stacks.append(self.stack)
        self.stack = []

    def since_mark(self) -> list[Any]:
        values, self.stack = self.stack, self.outer_stacks.pop()
        return values

    def push_since_mark(self, kind: Callable[[list[Any]], Any]) -> None:
        values = self.since_mark()
        self.push(kind(values))

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def long(self, width: int) -> None:
        size = self.number(width)
        self.push(self.number(size, signed=True) if size <= 64 else Stub("int", (self.take(size),)))

    def named(self, module: Any, name: Any) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        self.push(Global(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}"))

    def call(self, function: Any, args: Any, *_keywords: Any) -> None:
        if not isinstance(args, tuple):
            raise TypeError
        name = function.name if isinstance(function, Global) else "object"
        self.push(self.builders[name](*args) if name in self.builders else Stub(name, args))

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Stub):
            self.stack[-1].state = state

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.elements if isinstance(target, Stub) else target).extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.entries if isinstance(target, Stub) else target).update(_as_dict(values))


def _as_dict(values: list[Any]) -> dict[Any, Any]:
    return {safe_key(key): value for key, value in zip(values[::2], values[1::2], strict=True)}


def safe_key(key: Any) -> Any:
    """Hashing a tuple walks all of it, so one that nests or is long is kept in a stub, hashed by identity."""
    if isinstance(key, str | int):
        return key
    if isinstance(key, tuple) and len(key) <= limits.DIMENSIONS and all(isinstance(k, str | int) for k in key):
        return key
    return Stub("key", (key,)) if isinstance(key, tuple | list | dict) else key


def _text(machine: _Machine, width: int) -> None:
    machine.push(machine.take(machine.number(width)).decode(errors="replace"))


_STOP = pickle.STOP[0]
_BY_OPCODE: dict[bytes, Callable[[_Machine], object]] = {
    pickle.PROTO: lambda m: m.take(1),
    pickle.FRAME: lambda m: m.take(8),
    pickle.MARK: _Machine.mark,
    pickle.POP: lambda m: m.stack.pop() if m.stack else m.since_mark(),
    pickle.POP_MARK: _Machine.since_mark,
    pickle.DUP: lambda m: m.push(m.stack[-1]),
    pickle.NONE: lambda m: m.push(None),
    pickle.NEWTRUE: lambda m: m.push(True),
    pickle.NEWFALSE: lambda m: m.push(False),
    pickle.INT: lambda m: m.push(int(m.line())),
    pickle.LONG: lambda m: m.push(int(m.line().removesuffix("L"))),
    pickle.BININT: lambda m: m.push(m.number(4, signed=True)),
    pickle.BININT1: lambda m: m.push(m.number(1)),
    pickle.BININT2: lambda m: m.push(m.number(2)),
    pickle.LONG1: lambda m: m.long(1),
    pickle.LONG4: lambda m: m.long(4),
    pickle.BINFLOAT: lambda m: m.push(struct.unpack(">d", m.take(8))[0]),
    pickle.SHORT_BINUNICODE: lambda m: _text(m, 1),
    pickle.BINUNICODE: lambda m: _text(m, 4),
    pickle.BINUNICODE8: lambda m: _text(m, 8),
    pickle.SHORT_BINSTRING: lambda m: _text(m, 1),
    pickle.BINSTRING: lambda m: _text(m, 4),
    pickle.SHORT_BINBYTES: lambda m: m.push(m.take(m.number(1))),
    pickle.BINBYTES: lambda m: m.push(m.take(m.number(4))),
    pickle.BINBYTES8: lambda m: m.push(m.take(m.number(8))),
    pickle.BYTEARRAY8: lambda m: m.push(m.take(m.number(8))),
    pickle.EMPTY_TUPLE: lambda m: m.push(()),
    pickle.TUPLE1: lambda m: m.push(tuple(m.pop(1))),
    pickle.TUPLE2: lambda m: m.push(tuple(m.pop(2))),
    pickle.TUPLE3: lambda m: m.push(tuple(m.pop(3))),
    pickle.TUPLE: lambda m: m.push_since_mark(tuple),
    pickle.EMPTY_LIST: lambda m: m.push([]),
    pickle.LIST: lambda m: m.push_since_mark(list),
    pickle.APPEND: lambda m: m.extend(m.pop(1)),
    pickle.APPENDS: lambda m: m.extend(m.since_mark()),
    pickle.EMPTY_SET: lambda m: m.push([]),  # sets become lists: their members need not be hashed
    pickle.ADDITEMS: lambda m: m.extend(m.since_mark()),
    pickle.FROZENSET: lambda m: m.push_since_mark(list),
    pickle.EMPTY_DICT: lambda m: m.push({}),
    pickle.DICT: lambda m: m.push_since_mark(_as_dict),
    pickle.SETITEM: lambda m: m.set_items(m.pop(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.since_mark()),
    pickle.BINPUT: lambda m: m.remember(m.number(1)),
    pickle.LONG_BINPUT: lambda m: m.remember(m.number(4)),
    pickle.MEMOIZE: lambda m: m.remember(len(m.memo)),
    pickle.BINGET: lambda m: m.push(m.memo[m.number(1)]),
    pickle.LONG_BINGET: lambda m: m.push(m.memo[m.number(4)]),
    pickle.GLOBAL: lambda m: m.named(m.line(), m.line()),
    pickle.STACK_GLOBAL: lambda m: m.named(*m.pop(2)),
    pickle.REDUCE: lambda m: m.call(*m.pop(2)),
    pickle.NEWOBJ: lambda m: m.call(*m.pop(2)),
    pickle.NEWOBJ_EX: lambda m: m.call(*m.pop(3)),
    pickle.BUILD: _Machine.build,
    pickle.BINPERSID: lambda m: m.push(m.persistent(m.stack.pop())),
}
_ACTIONS = {opcode[0]: action for opcode, action in _BY_OPCODE.items()}
