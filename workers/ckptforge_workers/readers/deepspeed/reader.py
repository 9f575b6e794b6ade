"""The row of `READERS` for DeepSpeed."""

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.readers.deepspeed.save import Save
from ckptforge_workers.readers.deepspeed.tags import find_tag_folder
from ckptforge_workers.readers.reuse import compared_with_saved_model


def read_deepspeed(folder: Folder, source: Source) -> Checkpoint | None:
    """None when `folder` is not a DeepSpeed checkpoint. The origin's folder is the one with the side files."""
    tag = find_tag_folder(folder, source.tag)
    if tag is None:
        return None
    if source.key not in (None, "module"):
        message = f"{folder.uri} is a DeepSpeed checkpoint, which has no key {source.key!r}. Leave `key` out"
        raise ConversionError("tensor_not_found", f"{message}, or give the model states file that holds that entry.")
    above = tag.storage.folder_above(tag.uri) if tag is folder and CONFIG not in tag.file_names else None
    checkpoint = Save(tag, source.model_copy(update={"tag": tag.name})).read((above or folder,))
    return checkpoint if source.tag else compared_with_saved_model(checkpoint, folder)
