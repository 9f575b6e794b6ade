"""The places that a job may read or write."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptforge.errors import ConversionError
from ckptforge.storage import locations


@dataclass(frozen=True)
class NamedKey:
    """What a named key may reach. A job keeps the one that it was submitted with."""

    name: str
    read_roots: list[str] | None = None  # None: the service's
    write_roots: list[str] | None = None
    admin: bool = False
    others_roots: list[str] = field(default_factory=list)  # where other keys write, which the service's do not open


class Roots:
    def __init__(self, setting: str, roots: Iterable[str]) -> None:
        self._setting = setting
        self._roots = [resolve_root(root) for root in roots]

    def require(self, uri: str) -> None:
        target = _target_of(uri)
        if not self.holding(target):
            through_link = " leads, through a link," if target != uri else " is"
            root = "/".join(uri.split("/")[:3]) if locations.scheme(uri) != "file" else "its folder"
            advice = f"Add {root} there and restart the service."
            raise ConversionError("access_denied", f"{uri}{through_link} outside {self._setting}. {advice}")

    def holding(self, target: str) -> list[str]:
        return [root for root in self._roots if _holds(root, target)]


class KeyRoots(Roots):
    """A named key's roots. A `closed` place is opened only by a root at or below it. Nothing passes the `ceiling`."""

    def __init__(self, setting: str, roots: Iterable[str], closed: Iterable[str], ceiling: Roots | None) -> None:
        super().__init__(setting, roots)
        self._closed = [place.casefold() for place in closed]  # the Hub and some disks ignore case
        self._ceiling = ceiling

    def require(self, uri: str) -> None:
        target = _target_of(uri)
        around = [place for place in self._closed if _holds(place, target.casefold())]
        if not any(all(_holds(place, root.casefold()) for place in around) for root in self.holding(target)):
            # One wording, or it would tell which places outside are links, or another key's.
            advice = "Use a location inside them, or have it added in CKPTFORGE_KEYS_FILE."
            raise ConversionError("access_denied", f"{uri} is, or leads, outside {self._setting}. {advice}")
        if self._ceiling:
            self._ceiling.require(uri)


def resolve_root(root: str) -> str:
    return locations.real(locations.normalize_start(root))


def _holds(root: str, target: str) -> bool:
    return locations.is_within(target, root) or (root.startswith("hf://") and target.startswith(f"{root}@"))


def _target_of(uri: str) -> str:
    if "\\" in uri and locations.scheme(uri) != "file":
        message = f"{uri} holds a backslash. Some stores read that as a slash, so no root can vouch for it. Rename it."
        raise ConversionError("access_denied", message)
    return locations.real(uri)
