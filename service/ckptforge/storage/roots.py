"""The places that a job may read or write."""

from collections.abc import Iterable

from ckptforge.errors import ConversionError
from ckptforge.storage import locations

_WHOLE_SCHEMES = ("s3://", "hf://")


class Roots:
    def __init__(self, setting: str, roots: Iterable[str]) -> None:
        self._setting = setting
        self._roots = [_resolve(root) for root in roots]

    def require(self, uri: str) -> None:
        target = locations.real(uri)
        revisions = tuple(f"{root}@" for root in self._roots if root.startswith("hf://"))
        if not (target.startswith(revisions) or any(locations.is_within(target, root) for root in self._roots)):
            through_link = " leads, through a link," if target != uri else " is"
            root = "/".join(uri.split("/")[:3]) if locations.scheme(uri) == "s3" else "its folder"
            advice = f"Add {root} there and restart the service."
            raise ConversionError("access_denied", f"{uri}{through_link} outside {self._setting}. {advice}")


def _resolve(root: str) -> str:
    if root in _WHOLE_SCHEMES:
        return root
    if root.rstrip("/") == "hf://models":
        return "hf://"
    if root.startswith("hf://"):  # may name only an owner
        return root.replace("hf://models/", "hf://", 1).rstrip("/")
    return locations.real(locations.normalize(root))
