"""Copies of a checkpoint that are made for one job: held on the run's disk, or staged in a bucket.

Each is a folder directly inside one with a name that is kept for the purpose, which is how it is told from a user's.
"""

from ckptforge.errors import ConversionError
from ckptforge.storage import locations

HELD = "_ckptforge_held"  # the Trainer's push_to_hub leaves out what starts with an underscore
STAGED = "_ckptforge_staged"


def is_in_copy(uri: str) -> bool:
    return not {HELD, STAGED}.isdisjoint(uri.split("/")[:-1])


def require_copy(uri: str) -> None:
    """A link may have such a name and lead anywhere, so it is judged by where it leads."""
    above = locations.parent(locations.real(uri))
    if not above or locations.name(above) not in (HELD, STAGED):
        message = f"{uri} is no temporary copy, which is a folder directly inside one named {STAGED} or {HELD}."
        raise ConversionError("invalid_recipe", message)
