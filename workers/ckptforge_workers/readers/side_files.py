"""The files beside the weights that a loader needs. Training state and adapters never come along."""

import re

from ckptforge.schemas.manifest import LineageEntry, Manifest
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import SENTENCE_MODULE, SENTENCE_MODULES, SIDE_FILE, manifest_name
from ckptforge_workers.readers.parts import refuse_broken_links
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer

_IN_SUBFOLDER = re.compile(r"config\.json|model\.safetensors|pytorch_model\.bin|[\w.-]+\.jinja")


def find_side_files(folder: Folder) -> dict[str, File]:
    refuse_broken_links(folder, SIDE_FILE.fullmatch)
    found = {name: folder.file(name) for name in folder.file_names if SIDE_FILE.fullmatch(name)}
    for name in folder.folder_names:
        wanted = name == "additional_chat_templates" or (SENTENCE_MODULES in found and SENTENCE_MODULE.fullmatch(name))
        if wanted and (inner := folder.folder(name)):
            found |= {f"{name}/{file}": inner.file(file) for file in inner.file_names if _IN_SUBFOLDER.fullmatch(file)}
    files = {name: file for name, file in found.items() if file}
    for file in files.values():
        refuse_lfs_pointer(file)
    return files


def find_lineage(folder: Folder, single_file: str | None) -> tuple[LineageEntry, ...]:
    """What earlier jobs merged into these weights."""
    for name in dict.fromkeys((manifest_name(single_file), manifest_name(None))):
        if file := folder.file(name):
            manifest = Manifest.parse(file.read_all(), file.uri)
            if single_file is None or any(listed.name == single_file for listed in manifest.files):
                return tuple(manifest.lineage)
    return ()
