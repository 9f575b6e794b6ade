"""`format: peft`: the adapter out of a training checkpoint, as PEFT saves it. No frozen weight is read."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES, TOKENIZER_FILE, TRAINABLES
from ckptforge_workers.checkpoint import Checkpoint, Json, dump_json
from ckptforge_workers.description.conventions import HEAD_NAME
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.findings import Findings, ungathered
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.naming.adapter_config import AdapterConfig, find_adapter_config
from ckptforge_workers.naming.peft_keys import PeftKey, choose_adapter, parse_peft_key
from ckptforge_workers.naming.wrappers import PEFT_PREFIX, without_prefixes
from ckptforge_workers.streaming.files import OutputFile
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.writers.safetensors_files import safetensors_file

_PARTNERS = {"a": "b", "b": "a", "embedding_a": "embedding_b", "embedding_b": "embedding_a"}
_TRAINABLE_ELSEWHERE = re.compile(r"\.(weight|bias)$")

Parts = Mapping[PeftKey, LazyTensor]


def adapter_weights(checkpoint: Checkpoint, output: Output, tag: str | None) -> list[OutputFile]:
    return [safetensors_file(ADAPTER_FILES[0], checkpoint.tensors)]


def only_adapter(checkpoint: Checkpoint, output: Output, findings: Findings) -> Checkpoint:
    """The adapter's tensors under their saved names, with its config and the tokenizer."""
    keys = {name: key for name in checkpoint.tensors if (key := parse_peft_key(name))}
    rest = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in keys}
    if foreign := [name for name in rest if is_adapter_tensor(name)]:
        raise ConversionError(
            "unsupported_feature", f"These are not the factors of PEFT's LoRA: {listing(foreign, 3)}."
        )
    advice = "Choose one with the output's `adapter_name`."
    chosen = choose_adapter(keys, checkpoint.tensors, output.adapter_name, advice)
    parts = {key: checkpoint.tensors[name] for name, key in keys.items() if _belongs(key, chosen)}
    _require_whole(parts, checkpoint)
    document, config = _config(checkpoint, parts, chosen, output, findings)
    tensors = {key.as_saved: tensor for key, tensor in parts.items() if not _is_tied_view(key, tensor, parts)}
    if chosen:
        biases = _trained_biases(rest, parts, config, checkpoint)
        tensors |= {saved: rest[name] for name, saved in biases.items() if saved not in tensors}
        _require_no_other_training(checkpoint, [name for name in rest if name not in biases], parts, findings)
    else:  # it is a saved adapter already
        tensors |= {without_prefixes(name): tensor for name, tensor in rest.items()}
    files = {name: file for name, file in checkpoint.files.items() if TOKENIZER_FILE.search(name)}
    for folder in checkpoint.origin.folders[:1]:  # what the run trained beside its adapter
        trained = (name for name in folder.file_names if name.startswith((f"{TRAINABLES}.", "value_head.")))
        files |= {name: file for name in trained if (file := folder.file(name))}
    adapter = checkpoint.with_tensors((PEFT_PREFIX + name, tensor) for name, tensor in tensors.items())
    return replace(adapter, files={**files, ADAPTER_CONFIG: dump_json(document)}, lineage=())


def _belongs(key: PeftKey, chosen: str | None) -> bool:
    """In a saved adapter, whose keys have no adapter's name, `modules_to_save` marks a stray copy."""
    return key.adapter == chosen if chosen else key.role != "saved"


def _is_tied_view(key: PeftKey, tensor: LazyTensor, parts: Parts) -> bool:
    """A tied head shows the embedding's token rows, which PEFT saves once."""
    is_head_rows = key.role == "tokens" and bool(HEAD_NAME.search(f"{key.module}.weight"))
    return is_head_rows and any(item is tensor and other != key for other, item in parts.items())


def _require_whole(parts: Parts, checkpoint: Checkpoint) -> None:
    uri = checkpoint.origin.source.uri
    if not any(key.role in _PARTNERS for key in parts):
        message = f"`format: peft` writes an adapter, and no LoRA factors are among {listing(checkpoint.tensors, 3)}."
        raise ConversionError("tensor_not_found", f"{message} To write a merged model, leave `format` out.")
    if empty := [key.as_saved for key, tensor in parts.items() if not tensor.numel]:
        raise ungathered(uri, empty)
    present = {(key.module, key.role) for key in parts}
    for key, tensor in parts.items():
        if key.role in _PARTNERS and (key.module, _PARTNERS[key.role]) not in present:
            message = f"{uri} has {key.as_saved} without its other factor. Save the adapter again, whole."
            raise ConversionError("incomplete_checkpoint", message)
        if key.role in _PARTNERS and tensor.ndim < 2:
            message = f"{key.as_saved} in {uri} is flat, as one rank's share is. Save the gathered adapter."
            raise ConversionError("incomplete_checkpoint", message)


def _config(
    checkpoint: Checkpoint, parts: Parts, chosen: str | None, output: Output, findings: Findings
) -> tuple[Json, AdapterConfig]:
    if file := find_adapter_config(checkpoint.origin, chosen):
        document = file.read_json()
        config = AdapterConfig.parse(document, file.uri)
        if output.alpha not in (None, config.lora_alpha):
            raise ConversionError("invalid_recipe", f"The output's `alpha` contradicts {file.uri}. Leave it out.")
        if file.name != ADAPTER_CONFIG and config.lora_alpha is not None:  # a trainer's note of a few settings
            document = _described(parts, config.lora_alpha) | document
        return document, config
    missing = f"No {ADAPTER_CONFIG} is beside the checkpoint"
    if output.alpha is None:
        message = f"{missing}, and the factors do not record lora_alpha."
        raise ConversionError("ambiguous_input", f"{message} Put the run's config there, or give the output `alpha`.")
    if unsaid := [key.module for key in parts if key.role == "tokens" or key.module.endswith(".experts")]:
        message = f"{missing}, and only it says what the tensors of {listing(unsaid, 2)} are for. Put it there."
        raise ConversionError("ambiguous_input", message)
    findings.warn("config_made", f"{missing}, so one is made for plain LoRA, from the tensors and `alpha`.")
    document = _described(parts, output.alpha)
    return document, AdapterConfig.parse(document, ADAPTER_CONFIG)


def _described(parts: Parts, alpha: float) -> Json:
    ranks = {key.module: tensor.shape[0] for key, tensor in parts.items() if key.role in ("a", "embedding_a")}
    usual, roles = Counter(ranks.values()).most_common(1)[0][0], {key.role for key in parts}
    return {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {f"^{re.escape(module)}": rank for module, rank in sorted(ranks.items()) if rank != usual},
        "modules_to_save": sorted({key.module for key in parts if key.role == "saved"}) or None,
        "use_dora": "magnitude" in roles,
        "lora_bias": "bias" in roles,
        "inference_mode": True,
    }


def _trained_biases(
    rest: Mapping[str, LazyTensor], parts: Parts, config: AdapterConfig, checkpoint: Checkpoint
) -> dict[str, str]:
    """The saved name of each bias that the config says was trained. A `base` may have respelled them."""
    if config.bias not in ("all", "lora_only"):
        return {}
    wrapped = {f"{key.module}.base_layer.bias" for key in parts if key.role in _PARTNERS}
    view = view_of(checkpoint.with_tensors(rest))
    adapted = {view.sources.get(place, [place])[0]: name for name, place in view.locate(sorted(wrapped)).items()}
    others = [name for name in rest if config.bias == "all" and name.endswith("bias") and "original_module" not in name]
    return {name: without_prefixes(name) for name in others} | adapted


def _require_no_other_training(checkpoint: Checkpoint, left: list[str], parts: Parts, findings: Findings) -> None:
    """Where the frozen tensors are absent, whatever else is there was trained."""
    origin = checkpoint.origin
    adapted = {f"{key.module}.weight" for key in parts}
    lacks_frozen = (origin.frozen_excluded or origin.source.trainable_only) and adapted.isdisjoint(map(unwrap, left))
    if lacks_frozen and (trained := [unwrap(name) for name in left if _TRAINABLE_ELSEWHERE.search(name)]):
        message = (
            f"An adapter has no place for {listing(trained, 3)}. If the run trained those, use merge_lora instead."
        )
        findings.refuse("dropped_training", message)
