"""Finds names among others that differ by wrappers or a prefix. Shapes never decide: a model's towers share them."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.naming.wrappers import unwrap

_MOST_ROOTS = 32  # first segments that are tried as a missing prefix


class _Index:
    def __init__(self, spellings: Mapping[str, str]) -> None:
        self._spellings = spellings

    @cached_property
    def _by_bare(self) -> dict[str, set[str]]:
        by_bare: dict[str, set[str]] = {}
        for spelling, name in self._spellings.items():
            by_bare.setdefault(unwrap(spelling), set()).add(name)
        return by_bare

    def find(self, spelling: str) -> str | None:
        if spelling in self._spellings:
            return self._spellings[spelling]
        names = sorted(self._by_bare.get(spelling, ()))
        if len(names) > 1:
            raise ConversionError("ambiguous_input", f"{listing(names)} all spell one tensor. Drop all but one.")
        return names[0] if names else None


def match_names(
    names: Iterable[str], among: Mapping[str, str], parts: Iterable[str] = (), taken: Collection[str] = ()
) -> dict[str, str]:
    """Map each name to the tensor that it stands for, if any. `among` has the tensor of each known spelling.

    Tried in turn: the exact name; both sides without wrappers; and, for the names still left, the one change of prefix
    that finds the most of those not yet `taken`. That may put one of the model's `parts` in place of a first segment,
    since a part can be loaded and trained alone. If two changes do equally well and disagree, that is refused.
    """
    names, index = list(names), _Index(among)
    matches = {name: found for name in names if (found := among.get(name) or index.find(unwrap(name)))}
    left = {name: unwrap(name) for name in names if name not in matches}
    if not left:
        return matches
    taken = {*taken, *matches.values()}
    roots = [*dict.fromkeys(["model.", *filter(None, (_root(unwrap(name)) for name in among))])][:_MOST_ROOTS]
    parts = [f"{part}." for part in parts]
    shifts = [{name: root + bare for name, bare in left.items()} for root in dict.fromkeys([*roots, *parts])]
    rootless: dict[str, dict[str, str]] = {}
    for name, bare in left.items():
        rootless.setdefault(_root(bare), {})[name] = bare.removeprefix(_root(bare))
    shifts += (
        {name: part + rest for name, rest in group.items()}
        for group in list(rootless.values())[:_MOST_ROOTS]
        for part in ("", *parts)
    )
    options = [
        {name: found for name, shifted in shift.items() if (found := index.find(shifted)) and found not in taken}
        for shift in shifts
    ]
    best = max(options, key=len)
    if rival := next((option for option in options if len(option) == len(best) and option != best), None):
        readings = " or ".join(f"{name} as {found}" for name, found in (min(best.items()), min(rival.items())))
        raise ConversionError("ambiguous_input", f"The names match the base's in two ways: {readings}. Rename them.")
    return matches | best


def _root(name: str) -> str:
    """The first segment with its dot, if a module's name follows it."""
    return name.partition(".")[0] + "." if name.count(".") > 1 or name.startswith("model.") else ""
