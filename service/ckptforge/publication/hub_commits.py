"""Committing to a branch on the Hub, where nothing can be aborted and no marker shows who else is writing.

A commit names its parent, and the Hub refuses it once the branch has moved on. So whoever commits has seen all that it
replaces, and a commit whose fate is unknown is called off by moving the branch.
"""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage import File, Storage
from ckptforge.storage.file_names import MODEL_CARD
from ckptforge.storage.reading import sha256_of

if TYPE_CHECKING:
    from ckptforge.storage.hub_branch import Branch

FENCE_FILE = ".ckptforge-fence"  # a commit has to change something; the next output removes it


def call_off(
    target: Target, branch: "Branch", is_own: Callable[[Manifest], bool], sent_on: str | None = None
) -> Manifest | None:
    """The manifest if the commit has arrived. Otherwise it never will. `sent_on` is its parent, where that is known."""

    def settle() -> Manifest | None:
        nonlocal sent_on
        head = branch.head().commit
        if (found := target.manifest()) and is_own(found):
            return found
        sent_on = sent_on or head
        if head and head == sent_on:
            fence = branch.addition(FENCE_FILE, secrets.token_hex(8).encode())
            branch.commit(head, "Call off an unfinished ckptforge commit", [fence], [])
        return None

    return target.storage.patience.retry(settle)


def has_own_card(target: Target, manifest: Manifest | None) -> bool:
    """Whether the model card is the one that came with this output. Once edited, it is its editor's."""
    entry = target.reader.stat(target.locate(MODEL_CARD))
    stamp = manifest.stamps.get(MODEL_CARD) if manifest else None
    return bool(entry and stamp and sha256_of(File(entry, target.reader, Storage())) == stamp)
