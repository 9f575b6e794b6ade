"""Reads pickles as data. Nothing that a pickle names is imported or called.

Python's own unpickler trusts the sizes and nesting that a pickle claims, so even a subclass can be made to exhaust
memory or the C stack. This one checks each before use, and no instruction costs more than the bytes behind it.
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


class PickleEnded(ConversionError):
    """The data stopped before the pickle did."""


Builders = Mapping[str, Callable[..., Any]]
MOST_ARGUMENTS = 16
_FAULTS = (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError, struct.error, EOFError)
_PADDING = b"\0" * 4  # not an opcode, so that the common instructions need not look out for the end
_UINT32 = struct.Struct("<I").unpack_from


def unpickle(
    data: bytes,
    where: str,
    builders: Builders,
    persistent: Callable[[Any], Any],
    start: int = 0,
) -> tuple[Any, int]:
    """Return the object and the offset after it.

    A call to a name in `builders` goes to that function of ours; any other becomes a `Stub`.
    """
    limits.require_within(len(data) - start, limits.PICKLE_BYTES, f"The size of the pickle in {where}")
    machine = Machine(data, start, builders, persistent)
    return machine.load(where, limits.PICKLE_OBJECTS), machine.position


class Machine:
    def __init__(self, data: bytes, start: int, builders: Builders, persistent: Callable[[Any], Any]) -> None:
        self.move_to(data, start)
        self.builders, self.persistent = builders, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []

    def move_to(self, data: bytes, start: int = 0) -> None:
        self.data, self.size, self.position = data + _PADDING, len(data), start

    def load(self, where: str, most_instructions: int) -> Any:
        try:
            if self.run(most_instructions):
                return self.stack.pop()
        except _FAULTS as error:
            if isinstance(error, EOFError) or self.position > self.size:
                raise PickleEnded("corrupt_checkpoint", f"{where} is cut short. Copy it again.") from error
            message = f"{where} is damaged: its pickle makes no sense at byte {self.position:,}. Copy it again."
            raise ConversionError("corrupt_checkpoint", message) from error
        except ConversionError as error:
            raise ConversionError(error.code, f"{where}: {error.message}", error.retryable) from error
        raise ConversionError("limit_exceeded", f"The pickle in {where} has over {most_instructions:,} instructions.")

    def run(self, most_instructions: int) -> bool:
        """Whether it reached the end. The commonest instructions are inline, in order of frequency, for speed."""
        data, size, position = self.data, self.size, self.position
        stack, marks, memo, push, pop = self.stack, self.marks, self.memo, self.stack.append, self.stack.pop
        try:
            for _ in range(most_instructions):
                opcode = data[position]
                position += 1
                if opcode == 0x72 and _UINT32(data, position)[0] == len(memo):  # LONG_BINPUT
                    memo.append(stack[-1])
                    position += 4
                elif opcode == 0x68:  # BINGET
                    push(memo[data[position]])
                    position += 1
                elif opcode == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif opcode == 0x4B:  # BININT1
                    push(data[position])
                    position += 1
                elif opcode == 0x28:  # MARK
                    marks.append(len(stack))
                elif opcode == 0x52 or opcode == 0x81:  # REDUCE, NEWOBJ
                    args = pop()
                    stack[-1] = self.call(stack[-1], args)
                elif opcode == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif opcode == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif opcode == 0x86:  # TUPLE2
                    last = pop()
                    stack[-1] = (stack[-1], last)
                elif opcode == 0x58:  # BINUNICODE
                    first = position + 4
                    position = first + _UINT32(data, position)[0]
                    if position > size:
                        raise EOFError
                    push(data[first:position].decode("utf-8", "surrogatepass"))
                elif opcode == 0x29:  # EMPTY_TUPLE
                    push(())
                elif opcode == 0x4D:  # BININT2
                    push(data[position] | data[position + 1] << 8)
                    position += 2
                elif opcode == 0x6A:  # LONG_BINGET
                    position += 4
                    push(memo[_UINT32(data, position - 4)[0]])
                elif opcode == 0x2E:  # STOP
                    return True
                else:
                    self.position = position
                    _ACTIONS[opcode](self)
                    data, size, position = self.data, self.size, self.position
            return False
        finally:
            self.position = max(position, self.position)

    def take(self, count: int) -> bytes:
        start = self.position
        if count > self.size - start:
            raise EOFError
        self.position += count
        return self.data[start : start + count]

    def number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), "little", signed=signed)

    def line(self) -> str:
        end = self.data.find(b"\n", self.position)
        if end < 0:
            raise EOFError
        return self.take(end + 1 - self.position)[:-1].decode()

    def pop(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise IndexError
        return self._pop_from(len(self.stack) - count)

    def since_mark(self) -> list[Any]:
        return self._pop_from(self.marks.pop())

    def _pop_from(self, index: int) -> list[Any]:
        values = self.stack[index:]
        del self.stack[index:]
        return values

    def discard(self) -> None:
        (self.marks if self.marks[-1:] == [len(self.stack)] else self.stack).pop()

    def remember(self, index: int) -> None:
        if index > self.position:  # picklers count up, and each entry takes more than a byte
            raise IndexError
        self.memo.extend([None] * (index + 1 - len(self.memo)))
        self.memo[index] = self.stack[-1]

    def long(self, width: int) -> Any:
        size = self.number(width)
        return self.number(size, signed=True) if size <= 64 else Stub("int", (self.take(size),))

    def call(self, function: Any, args: Any) -> Any:
        if type(args) is not tuple:
            raise TypeError
        name = function.name if type(function) is Global else "object"
        builder = self.builders.get(name)
        return builder(*args) if builder and len(args) <= MOST_ARGUMENTS else Stub(name, args)

    def frame(self) -> None:
        self.take(8)

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Stub):
            self.stack[-1].state = state

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.elements if isinstance(target, Stub) else target).extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        _with_items(target.entries if isinstance(target, Stub) else target, values)


def _named(module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise TypeError
    return Global(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}")


def _with_items(target: Any, values: list[Any]) -> Any:
    if type(target) is not dict:
        raise TypeError
    for index in range(0, len(values), 2):
        key = values[index]
        target[key if type(key) is str else safe_key(key)] = values[index + 1]
    return target


def safe_key(key: Any) -> Any:
    """Hashing a tuple walks all of it, and huge numbers can be made to collide. Stubs hash by identity."""
    risky = abs(key) >= 2**60 if isinstance(key, int) else isinstance(key, tuple | list | dict)
    return Stub("key", (key,)) if risky else key


def _pushing(make: Callable[[Machine], Any]) -> Callable[[Machine], None]:
    return lambda machine: machine.stack.append(make(machine))


_VALUES: dict[bytes, Callable[[Machine], Any]] = {
    pickle.DUP: lambda m: m.stack[-1],
    pickle.INT: lambda m: int(m.line()),
    pickle.LONG: lambda m: int(m.line().removesuffix("L")),
    pickle.BININT: lambda m: m.number(4, signed=True),
    pickle.LONG1: lambda m: m.long(1),
    pickle.LONG4: lambda m: m.long(4),
    pickle.BINFLOAT: lambda m: struct.unpack(">d", m.take(8))[0],
    pickle.SHORT_BINUNICODE: lambda m: m.take(m.number(1)).decode("utf-8", "surrogatepass"),
    pickle.BINUNICODE8: lambda m: m.take(m.number(8)).decode("utf-8", "surrogatepass"),
    pickle.SHORT_BINSTRING: lambda m: m.take(m.number(1)).decode(errors="replace"),  # Python 2: text or bytes
    pickle.BINSTRING: lambda m: m.take(m.number(4)).decode(errors="replace"),
    pickle.SHORT_BINBYTES: lambda m: m.take(m.number(1)),
    pickle.BINBYTES: lambda m: m.take(m.number(4)),
    pickle.BINBYTES8: lambda m: m.take(m.number(8)),
    pickle.BYTEARRAY8: lambda m: m.take(m.number(8)),
    pickle.TUPLE3: lambda m: tuple(m.pop(3)),
    pickle.EMPTY_LIST: lambda m: [],
    pickle.LIST: Machine.since_mark,
    pickle.EMPTY_SET: lambda m: [],  # sets become lists: their members need not be hashed
    pickle.FROZENSET: Machine.since_mark,
    pickle.DICT: lambda m: _with_items({}, m.since_mark()),
    pickle.GLOBAL: lambda m: _named(m.line(), m.line()),
    pickle.STACK_GLOBAL: lambda m: _named(*m.pop(2)),
    pickle.NEWOBJ_EX: lambda m: m.call(*m.pop(3)[:2]),
    pickle.OBJ: lambda m: Stub("object", tuple(m.since_mark())),
}
_EFFECTS: dict[bytes, Callable[[Machine], object]] = {
    pickle.PROTO: lambda m: m.take(1),
    pickle.FRAME: lambda m: m.frame(),
    pickle.POP: Machine.discard,
    pickle.POP_MARK: Machine.since_mark,
    pickle.NONE: lambda m: m.stack.append(None),
    pickle.NEWTRUE: lambda m: m.stack.append(True),
    pickle.NEWFALSE: lambda m: m.stack.append(False),
    pickle.EMPTY_DICT: lambda m: m.stack.append({}),
    pickle.APPEND: lambda m: m.extend(m.pop(1)),
    pickle.APPENDS: lambda m: m.extend(m.since_mark()),
    pickle.ADDITEMS: lambda m: m.extend(m.since_mark()),
    pickle.SETITEM: lambda m: m.set_items(m.pop(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.since_mark()),
    pickle.BINPUT: lambda m: m.remember(m.number(1)),
    pickle.LONG_BINPUT: lambda m: m.remember(m.number(4)),
    pickle.BUILD: lambda m: m.build(),
    pickle.BINPERSID: lambda m: m.stack.append(m.persistent(m.stack.pop())),
}
_ACTIONS = {code[0]: _pushing(make) for code, make in _VALUES.items()} | {
    code[0]: effect for code, effect in _EFFECTS.items()
}
