"""What a run saved beside its adapter: other trained tensors, the live model's config, and its tokenizer."""

from collections.abc import Iterator
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.recipe.steps.lora import LoraStep
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    COMPANION_FOLDER,
    CONFIG,
    SENTENCE_MODULE,
    SENTENCE_MODULES,
    SHARD,
    SIDE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    TRAINABLES,
    holds_weights,
)
from ckptforge_workers.checkpoint import Checkpoint, SideFile
from ckptforge_workers.description import sizes
from ckptforge_workers.description.fields import walk
from ckptforge_workers.description.meaning import disagreements, with_defaults
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.quantization.declaration import config_undeclared
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.lora.adapter import Replacement
from ckptforge_workers.steps.lora.opening import Opened

_FOR_TRAINING = ("use_cache", "_name_or_path")  # of the live config: the base's hold


def adapter_folder(checkpoint: Checkpoint, opened: Opened, step: LoraStep) -> Folder | None:
    """None for a lone file, whose neighbours could be anything, and where the neighbours are the model itself."""
    folder = next(iter(opened.holder.origin.folders), None)
    if folder is None or ADAPTER_CONFIG not in folder.file_names:
        return None
    if step.adapter:
        return None if folder.uri in (own.uri for own in checkpoint.origin.folders[:1]) else folder
    is_saved_adapter = checkpoint.origin.source.base and checkpoint.origin.format in ("safetensors", "torch")
    return folder if is_saved_adapter else None


def trained_beside(folder: Folder, opened: Opened, base: View, context: StepContext) -> dict[str, Replacement]:
    found: dict[str, Replacement] = {}
    files: dict[str, str] = {}
    adapted = {update.weights[0] for update in opened.adapter.updates}
    for uri in _weight_locations(folder):
        expected = uri.rpartition("/")[2].startswith(f"{TRAINABLES}.")
        try:
            tensors = context.open(Source(uri=uri, trainable_only=True)).tensors
        except ConversionError as error:
            if expected or error.retryable:
                raise
            tensors = {}
        if any(map(is_adapter_tensor, tensors)) and not expected:
            continue  # the adapter again, as the trainer saved it for resuming
        names = {unwrap(name): tensor for name, tensor in tensors.items() if not is_adapter_tensor(name)}
        # With adapted weights it is a whole model, and nothing says whether from before the merge or after.
        places = {} if expected else base.locate(names)
        is_part = names and len(places) == len(names) and not set(places.values()) & set(base.locate(adapted).values())
        if expected or is_part:
            for name, place in ({name: name for name in names} | base.locate(names)).items():
                if files.setdefault(place, uri) != uri:
                    message = f"{files[place]} and {uri} both hold {name}. Move the one that is not the run's away."
                    raise ConversionError("ambiguous_input", message)
            found |= {name: Replacement(tensor, "whole") for name, tensor in names.items()}
        else:
            message = f"{uri} lies beside the adapter, and is not known as a part of this base. If the run trained it, "
            context.findings.refuse("unknown_weights", f"{message}add it with `graft`; else move it away.")
    return found


def _weight_locations(folder: Folder) -> Iterator[str]:
    for name in folder.file_names:
        is_other = holds_weights(name) and not (name.startswith("adapter_model") or SIDE_FILE.fullmatch(name))
        if is_other and not SHARD.fullmatch(name):  # a shard goes with its index
            yield folder.listing.files[name].uri
    for name in filter(COMPANION_FOLDER.search, folder.folder_names):
        inner = folder.folder(name)
        if inner and any(map(holds_weights, inner.file_names)) and ADAPTER_CONFIG not in inner.file_names:
            yield inner.uri


def with_live_config(checkpoint: Checkpoint, holder: Checkpoint, findings: Findings) -> Checkpoint:
    """The run may have changed labels, token ids or rope scaling. What earlier steps set still holds."""
    live, own = holder.json(CONFIG), checkpoint.config
    if not live or live.get("model_type") != own.get("model_type", live.get("model_type")):
        return checkpoint
    live = {key: value for key, value in config_undeclared(live).items() if key not in _FOR_TRAINING}
    live |= {key: own[key] for key in (*_FOR_TRAINING, "architectures") if key in own}
    start = checkpoint.unedited_config or (file.read_json() if (file := checkpoint.origin.beside(CONFIG)) else {})
    before = dict(walk(with_defaults(start)))
    edits = {path: value for path, value in walk(with_defaults(own)) if before.get(path) != value}
    config = sizes.changed_config(live, {path: edits[path] for path in edits if "label" not in path[-1]})
    if changed := disagreements(own, config):
        findings.warn(
            "config_replaced", f"The run's config.json is used, and differs from the base's in {listing(changed)}."
        )
    return replace(checkpoint.with_json(CONFIG, config), unedited_config=live)


def with_files_beside(checkpoint: Checkpoint, holder: Checkpoint, findings: Findings) -> Checkpoint:
    """The model was trained with the tokenizer, processor and modules that were saved beside its adapter."""
    own = checkpoint.files
    theirs = {name: file for name, file in holder.files.items() if name != CONFIG and "quant" not in name}
    different = {name: file for name, file in theirs.items() if name not in own or not _same_file(own[name], file)}
    # Loaders prefer these files to what tokenizer_config.json says, so the base's would hide the adapter's.
    inline = "chat_template" in (holder.json(TOKENIZER_CONFIG) or {})
    hides = {CHAT_TEMPLATE: inline, "special_tokens_map.json": TOKENIZER_CONFIG in different}
    stale = [name for name in own if hides.get(name) and name not in theirs]
    if overridden := sorted(filter(TOKENIZER_FILE.search, [*(name for name in different if name in own), *stale])):
        text = f"The adapter's tokenizer differs from the base's, and is used in its place: {listing(overridden)}."
        findings.warn("tokenizer_replaced", text)
    if SENTENCE_MODULES in different:
        stale += (name for name in own if SENTENCE_MODULE.match(name))
    kept = {name: file for name, file in own.items() if name not in stale or name in theirs}
    # The code that its tokenizer or config names lies there too.
    origin = replace(checkpoint.origin, folders=(*checkpoint.origin.folders, *holder.origin.folders[:1]))
    return replace(checkpoint, files=kept | different, origin=origin)


def _same_file(one: SideFile, other: SideFile) -> bool:
    sizes = {file.size if isinstance(file, File) else len(file) for file in (one, other)}
    if len(sizes) > 1 or sizes.pop() > 2**26:
        return False
    return len({file.read_all() if isinstance(file, File) else file for file in (one, other)}) == 1
