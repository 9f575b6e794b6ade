"""Reading JSON and YAML that users wrote."""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.documents import likely_slip


class _Loader(yaml.SafeLoader):
    """Counts as it goes: YAML is slow to parse, and a merge copies every key of another mapping."""

    _nodes = _merged_keys = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._nodes += 1
        limits.require_within(self._nodes, limits.RECIPE_VALUES, "The number of values in the recipe")
        limits.require_within(self._depth, limits.NESTING, "The recipe's depth of nesting")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        self._merged_keys += len(node.value)
        limits.require_within(self._merged_keys, limits.RECIPE_VALUES, "The number of keys in the recipe")


def _as_written(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    return str(node.value)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 0500 as octal and 1:30 as 90. Left as text, each gets its field's own rules."""
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][0-9_]{0,40})", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _as_written)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def parse_document(data: bytes | str) -> Any:
    """Parse JSON, else YAML, refusing repeated keys."""
    limits.require_within(len(data), limits.RECIPE_BYTES, "The recipe's size in bytes")
    try:
        text = data.decode(json.detect_encoding(data)) if isinstance(data, bytes) else data.removeprefix("\ufeff")
        if not text.strip():
            raise ConversionError("invalid_recipe", "The recipe is empty. It needs at least a `source`.")
        try:
            return json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            return yaml.load(text, _Loader)
    except RecursionError:
        raise ConversionError("limit_exceeded", f"The recipe is nested over {limits.NESTING} levels deep.") from None
    except UnicodeError:
        raise ConversionError("invalid_recipe", "The recipe's text encoding is unknown. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        slip = likely_slip(text, error.problem_mark.line + 1) if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else slip
        raise ConversionError("invalid_recipe", f"Not valid JSON or YAML{where}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError, KeyError, IndexError, TypeError) as error:  # tags such as !!bool raise these
        raise ConversionError("invalid_recipe", f"Not valid JSON or YAML: {str(error).splitlines()[0]}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ConversionError("invalid_recipe", f"The key {key!r} is given twice.")
        mapping[key] = value
    return mapping


def check_document(document: Any) -> None:
    """Refuse deep nesting, YAML aliases that multiply, and text that no database can store."""
    pending, count, characters = [(document, 0)], 0, 0
    while pending:
        value, depth = pending.pop()
        count += 1
        limits.require_within(depth, limits.NESTING, "The recipe's depth of nesting")
        limits.require_within(count + len(pending), limits.RECIPE_VALUES, "The number of values in the recipe")
        if isinstance(value, dict):
            pending += [(item, depth + 1) for pair in value.items() for item in pair]
        elif isinstance(value, list | tuple):
            pending += [(item, depth + 1) for item in value]
        elif isinstance(value, str):
            characters += len(value)
            limits.require_within(characters, limits.RECIPE_BYTES, "The recipe's size in bytes")
            if re.search("[\x00\ud800-\udfff]", value):
                raise ConversionError("invalid_recipe", "A value holds a NUL character or broken Unicode.")
