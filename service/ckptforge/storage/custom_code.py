"""The Python files that a config's `auto_map` leads to. They are only ever read as text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w*)[ \t]+import\b[ \t]*(\([\w\s,]*|.*)", re.MULTILINE)
_COMMENT = re.compile("#.*")


def named_files(config: Mapping[str, Any]) -> Iterator[str]:
    auto_map = config.get("auto_map")
    for classes in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        for reference in classes if isinstance(classes, list) else [classes]:
            if isinstance(reference, str) and "--" not in reference:  # else it lives in another repository
                yield f"{reference.rpartition('.')[0]}.py"


def with_imports(names: Iterable[str], read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    """Those of the files that `read` finds, and all that they import from beside them."""
    found: dict[str, bytes] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found and (content := read(name)) is not None:
            found[name] = content
            code = _COMMENT.sub("", content.decode("utf-8-sig", errors="replace"))
            for module, members in _RELATIVE_IMPORT.findall(code):
                pending += [f"{item}.py" for item in ([module] if module else re.findall(r"\w+", members))]
    return found
