"""Which files `submit --stage` has to send for one input."""

from contextlib import suppress
from pathlib import Path

from ckptforge.client import inputs
from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import File, Storage
from ckptforge.storage.file_names import ADAPTER_CONFIG, SHARD, TRAINER_STATE, is_input, is_weights, leads_to_weights
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.model import family_of
from ckptforge_workers.readers.opening import read_source
from ckptforge_workers.readers.sniffing import is_checkpoint


def files_of(source: Source, is_base: bool) -> set[Path]:
    """Those that reading it opens, its custom code, and whatever was trained along with an adapter."""
    storage = Storage()
    checkpoint = read_source(source, storage, config_will_do=is_base)
    adapter_config = checkpoint.origin.beside(ADAPTER_CONFIG)
    opened = [storage.open(entry) for entry in storage.opened.values()]
    # In search of oddly named weights, the reader looks into other files too.
    files = {Path(file.uri) for file in opened if is_input(file.name) or is_checkpoint(file)}
    files |= {Path(file.uri) for file in checkpoint.files.values() if isinstance(file, File)}
    for folder in (Path(each.uri) for each in checkpoint.origin.folders):
        files.update(inputs.side_files(folder))
        files.update(inputs.adapter_companions(folder) if adapter_config else ())
    more = _extra_files(checkpoint, files)
    if any(finding.code == "masters_differ" for finding in checkpoint.origin.findings):
        more.append(TRAINER_STATE)  # without it the service would not compare them
    return files | {Path(file.uri) for name in more if (file := checkpoint.origin.beside(name))}


def _extra_files(checkpoint: Checkpoint, chosen: set[Path]) -> list[str]:
    """The weights that the config's class loads from files of their own. Asking takes seconds, so it is done last."""
    origin = checkpoint.origin
    others = (name for folder in origin.folders for name in folder.file_names if Path(folder.uri, name) not in chosen)
    if any(is_weights(name) and not (leads_to_weights(name) or SHARD.fullmatch(name)) for name in others):
        base = origin.source.base
        with suppress(Undescribed, ConversionError):  # the service has the last word, and may alone reach the base
            config = checkpoint.config or (read_source(base, Storage(), config_will_do=True).config if base else {})
            return list(family_of(config).extra_files)
    return []
