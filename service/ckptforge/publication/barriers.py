"""Side files that change with the weights. No request switches two files, so meanwhile nothing can read these.

A barrier takes the place of each before the weights switch, and gives way to the new file after. So all that a loader
can read is of one output. Both versions wait in the attempt's hidden folder, for the commit to go either way.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from ckptforge.schemas.manifest import Manifest
from ckptforge.storage.file_names import ADAPTER_CONFIG, CONFIG, SHARD, leads_to_weights
from ckptforge.storage.store import STAGING_PREFIX

# Its first byte is no UTF-8, so that it fails even as a vocabulary or a template, which may be any text.
BARRIER = b"\xff ckptforge is replacing this model. If that lasts, its writer died: run the conversion again.\n"
# Loaders pass over some files that they cannot read, as generation_config.json, but never over these.
_ESSENTIAL = (CONFIG, ADAPTER_CONFIG)
Age = Literal["old", "new"]


def hidden_folder(attempt: str) -> str:
    return STAGING_PREFIX + attempt


def hidden_name(attempt: str, age: Age, name: str) -> str:
    """On a disk, the new ones lie beside the new weights, so that a loader can try them there."""
    return f"{hidden_folder(attempt)}/{name}" if age == "new" else f"{hidden_folder(attempt)}/.old/{name}"


def side_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if not (leads_to_weights(name) or SHARD.fullmatch(name))]


def needing_barriers(old: Manifest | None, present: Collection[str], new: Manifest) -> list[str]:
    """Those that are added, dropped or changed, and with any of them the essential ones."""
    before = _digests(old, present) if old else {}
    after = _digests(new, [file.name for file in new.files])
    names = before.keys() | after.keys()
    changed = {name for name in names if before.get(name) != after.get(name)}
    return sorted(changed | names.intersection(_ESSENTIAL)) if changed else []


def essential_first(names: Collection[str]) -> tuple[list[str], list[str]]:
    return [name for name in names if name in _ESSENTIAL], [name for name in names if name not in _ESSENTIAL]


def _digests(manifest: Manifest, names: Iterable[str]) -> Mapping[str, str]:
    wanted = set(side_files(names))
    return {file.name: file.sha256 for file in manifest.files if file.name in wanted}
