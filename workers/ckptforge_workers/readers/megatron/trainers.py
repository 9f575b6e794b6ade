"""What the trainers that are built on Megatron-Core keep around a save."""

from typing import Any

import yaml

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import BRIDGE_CONFIG, CONFIG, NEMO_CONFIG, TOKENIZER_CONFIG, TRACKER
from ckptforge_workers.readers.megatron.options import Options

_NEMO_WEIGHTS, _NEMO_CONTEXT = "weights", "context"


def nemo_weights(folder: Folder) -> Folder | None:
    """From the folder of one of NeMo's saves."""
    return folder.folder(_NEMO_WEIGHTS) if _NEMO_CONTEXT in folder.folder_names else None


def options_beside(save: Folder) -> Options:
    """Megatron-Bridge's or NeMo's."""
    if file := save.file(BRIDGE_CONFIG):
        return Options(_section(file, "model"), file.uri)
    context = _nemo_context(save)
    file = context.file(NEMO_CONFIG) if context else None
    return Options(_section(file, "config"), file.uri) if file else Options(None, save.uri)


def side_files_of(save: Folder) -> Folder:
    """Where the run's own config is, or else its tokenizer, which may have other tokens or templates than a base's."""
    if CONFIG in save.file_names:
        return save
    run = save.storage.folder_above(save.uri)
    if run and {CONFIG, TRACKER} <= run.listing.files.keys():
        return run
    context = _nemo_context(save)
    inner = (save.folder("hf"), save.folder("tokenizer"), context and context.folder("nemo_tokenizer"))
    return next((each for each in inner if each and TOKENIZER_CONFIG in each.file_names), save)


def _nemo_context(save: Folder) -> Folder | None:
    above = save.storage.folder_above(save.uri) if save.name == _NEMO_WEIGHTS else None
    return above and above.folder(_NEMO_CONTEXT)


def _section(file: File, name: str) -> dict[Any, Any]:
    """Newer releases of Megatron-Bridge nest most options under `transformer`."""
    try:
        model = yaml.safe_load(file.read_all(limits.RECIPE_BYTES))[name]
        return {**(model.get("transformer") or {}), **model}
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError, ValueError) as error:
        message = f"{file.uri} is damaged: it does not describe a model. Copy it again."
        raise ConversionError("corrupt_checkpoint", message) from error
