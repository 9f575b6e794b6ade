"""The checks that `verify` names, run on an output that is stored but not yet published."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ckptforge.errors import ConversionError
from ckptforge.manifest import WrittenFile
from ckptforge.recipe import Recipe
from ckptforge_workers.checkpoint import Checkpoint


def require_checkable(recipe: Recipe, checkpoint: Checkpoint) -> None:
    """Refuse now a check that could only fail to run after the whole output has been written."""
    if unknown := set(recipe.verify) - {"finite"}:
        raise ConversionError("unsupported_feature", f"This worker cannot verify {', '.join(sorted(unknown))}.")


def verify_stored(
    checks: Collection[str], files: Sequence[WrittenFile], places: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    """`places` says where each file can be read. `finite` is not run here: the writer checks as it goes."""
