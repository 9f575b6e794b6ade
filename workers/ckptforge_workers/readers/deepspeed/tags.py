"""Finds the folder of one saved step."""

from ckptforge.errors import ConversionError
from ckptforge.storage import Folder
from ckptforge.text import decode, listing


def is_tag_folder(folder: Folder) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in folder.file_names)


def find_tag_folder(folder: Folder, tag: str | None) -> Folder | None:
    """None when `folder` is not a DeepSpeed checkpoint."""
    if is_tag_folder(folder) and tag in (None, folder.name):
        return folder
    if tag is None and (latest := folder.file("latest")):
        tag = decode(latest.read_all(4096)).strip()
    if tag is not None:
        chosen = folder.folder(tag)
        if chosen is None or not is_tag_folder(chosen):
            message = f"{folder.uri} has no tag {tag!r}. Its folders are: {listing(folder.folder_names) or 'none'}."
            raise ConversionError("source_not_found", message)
        return chosen
    tags = [inner for name in folder.folder_names if (inner := folder.folder(name)) and is_tag_folder(inner)]
    if len(tags) > 1:
        message = f"{folder.uri} has no `latest` file and several tags: {listing(tag.name for tag in tags)}."
        raise ConversionError("ambiguous_input", f"{message} Choose one with `tag`.")
    return tags[0] if tags else None
