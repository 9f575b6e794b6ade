"""PEFT: a saved adapter, or the state dict of a wrapped model."""

import re
from collections.abc import Collection

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import ADAPTER_CONFIG
from ckptforge_workers.description.conventions import HEAD_NAME
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.naming.adapter_config import AdapterConfig
from ckptforge_workers.naming.peft_keys import PeftKey, choose_adapter, parse_peft_key
from ckptforge_workers.naming.wrappers import without_prefixes
from ckptforge_workers.steps.lora.adapter import Adapter, Contents, Replacement, Tensors, TokenRows, Update, pair
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.tensors.passes import same_values

_WRAPPED_WRAPPERS = re.compile(r"(\.base_layer)*$")


def recognises(names: Collection[str]) -> bool:
    return any(map(parse_peft_key, names))


def read(contents: Contents) -> Adapter:
    keys = {name: key for name in contents.tensors if (key := parse_peft_key(name))}
    plain = {name: tensor for name, tensor in contents.tensors.items() if name not in keys}
    if unknown := [name for name in plain if is_adapter_tensor(name)]:
        message = f"These are not tensors of plain LoRA: {listing(unknown, 3)}. Merge this adapter with PEFT."
        raise ConversionError("unsupported_feature", message)
    chosen = choose_adapter(keys, contents.tensors, contents.step.adapter_name, "Choose one with `adapter_name`.")
    if others := sorted({key.adapter for key in keys.values() if chosen and key.adapter and key.adapter != chosen}):
        contents.findings.warn("other_adapters", f"Only the adapter {chosen} is used. Left out: {listing(others)}.")
    adapter = Adapter([])
    layers: dict[str, dict[str, LazyTensor]] = {}
    tables: dict[str, LazyTensor] = {}
    for name, key in keys.items():
        tensor = contents.tensors[name]
        if key.role == "training_only" or (chosen and key.adapter not in (chosen, None)):
            continue
        if key.role == "saved":
            adapter.replacements[_saved_name(key, chosen)] = Replacement(tensor, "trained")
        elif key.role == "tokens":
            tables[key.module] = tensor
        else:
            layers.setdefault(key.module, {})[key.ending] = tensor
    for module in tables:
        adapter.token_rows |= _token_rows(module, tables, contents.config)
    # Files for ComfyUI and diffusers give each layer an alpha, as kohya's do.
    for name in [name for name in plain if name.endswith(".alpha") and plain[name].numel == 1]:
        if not contents.inside and (module := without_prefixes(name).removesuffix(".alpha")) in layers:
            layers[module]["alpha"] = plain.pop(name)
    adapter.updates = [_update(module, layers.pop(module), contents.config) for module in list(layers)]
    if contents.inside:
        adapter.model = _unwrapped(plain)
    elif chosen:
        adapter.replacements = _beside_factors(_unwrapped(plain), adapter, contents.config) | adapter.replacements
    else:
        adapter.replacements |= _saved_whole(plain, contents.config)
    return adapter


def _saved_name(key: PeftKey, chosen: str | None) -> str:
    """Where keys carry no adapter's name, what was taken for one is a submodule."""
    submodule = key.adapter if not chosen and key.adapter != "default" else None
    return ".".join(filter(None, (key.module, submodule, key.rest)))


def _update(wrapped: str, parts: Tensors, config: AdapterConfig) -> Update:
    outer = _WRAPPED_WRAPPERS.sub("", wrapped)
    module = unwrap(f"{outer}.").removesuffix(".")
    embedding = any("embedding" in role for role in parts)
    roles = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")
    a, b = pair(module, parts, *roles)
    promised = {"lora_magnitude_vector": config.use_dora, "lora_B.bias": config.lora_bias and not embedding}
    if missing := [role for role, expected in promised.items() if expected and role not in parts]:
        raise ConversionError(
            "incomplete_checkpoint", f"{module} has no {missing[0]}, which {ADAPTER_CONFIG} calls for."
        )
    return Update(
        module,
        (),
        a,
        b,
        bias=parts.get("lora_B.bias"),
        magnitude=parts.get("lora_magnitude_vector"),
        alpha=parts.get("alpha"),
        embedding=embedding,
        depth=wrapped.removeprefix(outer).count("."),
    )


def _token_rows(module: str, tables: Tensors, config: AdapterConfig) -> dict[str, TokenRows]:
    values, indices = tables[module], config.trainable_token_indices
    if isinstance(indices, dict):
        listed = [rows for suffix, rows in indices.items() if module.endswith(suffix)]
        if not listed and HEAD_NAME.search(f"{module}.weight"):
            return {}  # a tied head's view of the embedding's rows, which reach it through the tie
        # An encoder and a decoder each show the rows of the table that they share.
        twins = () if listed else (other for other in tables if same_values(tables[other], values))
        listed += [rows for twin in twins for suffix, rows in indices.items() if twin.endswith(suffix)]
        indices = listed[0] if listed else []
    if not indices:
        message = f"{module} has trained token rows, and no trainable_token_indices says which. Give `adapter_config`."
        raise ConversionError("ambiguous_input", message)
    return {f"{module}.weight": TokenRows(values, indices)}


def _unwrapped(tensors: Tensors) -> dict[str, LazyTensor]:
    model: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        if model.setdefault(unwrap(name), tensor) is not tensor:
            raise ConversionError("invalid_recipe", f"Without wrappers, two tensors would be named {unwrap(name)}.")
    return model


def _saved_whole(tensors: Tensors, config: AdapterConfig) -> dict[str, Replacement]:
    """The tensors of a saved adapter that are not factors."""
    replacements = {}
    for name, tensor in tensors.items():
        if ".original_module." in name:  # the untrained value, which some releases left in
            continue
        bare = unwrap(name)
        if bare.endswith("bias"):
            trained = config.bias != "none" or config.saves_whole(bare)
        else:
            trained = ".base_layer." not in name and (config.saves_whole(bare) or not config.peft_type)
        replacements[bare] = Replacement(tensor, "trained" if trained else "copy")
    return replacements


def _beside_factors(tensors: Tensors, adapter: Adapter, config: AdapterConfig) -> dict[str, Replacement]:
    """The model's own tensors, in a training checkpoint that is used as the adapter."""
    has_frozen = any(name in tensors for update in adapter.updates for name in update.weights)
    trained = {name for name in tensors if not has_frozen or (name.endswith("bias") and config.bias != "none")}
    return {name: Replacement(item, "trained" if name in trained else "incidental") for name, item in tensors.items()}
