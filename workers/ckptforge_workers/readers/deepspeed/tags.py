"""Finds the folder of one saved step."""

from ckptforge.errors import ConversionError, tolerating
from ckptforge.recipe.runs import read_pointer
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge.storage.file_names import DEEPSPEED_POINTERS

_EXPORTED = (".safetensors", "pytorch_model.bin", ".index.json")


def is_tag_folder(folder: Folder) -> bool:
    return any(name.endswith(("model_states.pt", "_optim_states.pt")) for name in folder.file_names)


def find_tag_folder(folder: Folder, tag: str | None) -> Folder | None:
    """None when `folder` is not a DeepSpeed checkpoint."""
    if is_tag_folder(folder) and tag in (None, folder.name):
        return folder
    wanted = [tag] if tag else [name for pointer in DEEPSPEED_POINTERS if (name := read_pointer(folder, pointer))]
    for name in wanted:
        if (chosen := folder.folder(name)) and is_tag_folder(chosen):
            return chosen
    tags = [inner for name in folder.folder_names if (inner := _listable(folder, name)) and is_tag_folder(inner)]
    names = listing(inner.name for inner in tags)
    if tag:
        raise ConversionError("source_not_found", f"{folder.uri} has no tag {tag!r}. Its tags are: {names or 'none'}.")
    # Trained models are often published with `latest`, and without the folder that it names.
    if wanted and (tags or not any(name.endswith(_EXPORTED) for name in folder.file_names)):
        advice = f"Choose another with `tag`: {names}." if tags else "Copy that folder too."
        message = f"`latest` in {folder.uri} names the tag {wanted[0][:200]!r}, whose files are not there."
        raise ConversionError("incomplete_checkpoint", f"{message} {advice}")
    if len(tags) > 1:
        message = f"{folder.uri} has no `latest` file and several tags: {names}."
        raise ConversionError("ambiguous_input", f"{message} Choose one with `tag`.")
    return tags[0] if tags else None


def _listable(folder: Folder, name: str) -> Folder | None:
    with tolerating("access_denied"):  # such as lost+found
        return folder.folder(name)
    return None
