"""Finds a step's adapter and its config, and refuses the kinds that no merge can express."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ckptforge.errors import ConversionError
from ckptforge.recipe.runs import step_in
from ckptforge.recipe.steps.lora import LoraStep
from ckptforge.schemas.documents import parse_json_object
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import ungathered
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.naming.adapter_config import AdapterConfig, find_adapter_config
from ckptforge_workers.naming.peft_keys import parse_peft_key
from ckptforge_workers.quantization import quantized_by
from ckptforge_workers.steps.context import NothingSelected, StepContext
from ckptforge_workers.steps.lora.adapter import Adapter, Contents
from ckptforge_workers.steps.lora.dialects.catalog import DIALECTS, INSIDE_A_MODEL

Correction = Literal["pissa", "olora"]

_UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after those tokens",
    "layer_replication": "it makes the model deeper than its base",
    "arrow_config": "it routes each token among adapters",
    "kasa_config": "it truncates the base and scales each rank apart",
    "use_qalora": "its factors act on pooled inputs",
    "use_bdlora": "its factors are stored as diagonal blocks",
}
# These shape only the training, or go with an `init_lora_weights` that is judged on its own.
_HARMLESS = {f"{name}_config" for name in "velora monteclora eva loftq corda astra lora_ga megatron".split()}  # noqa: SIM905
_PLAIN_STARTS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}
_BASE_CHANGING_START = re.compile(r"pissa(_niter_\d+)?|olora|loftq|corda|astra|lora_ga")
_CORRECTIONS: dict[str, Correction] = {"pissa": "pissa", "olora": "olora"}
_IN_THE_HEADER = "lora_adapter_metadata"


@dataclass(frozen=True)
class Opened:
    adapter: Adapter
    dialect: str
    config: AdapterConfig
    correction: Correction | None  # what its initialization took out of the base
    holder: Checkpoint  # where the factors are: the adapter's own checkpoint, or the source. Without its tensors

    @property
    def uri(self) -> str:
        return self.holder.origin.source.uri


def open_adapter(checkpoint: Checkpoint, step: LoraStep, context: StepContext) -> Opened:
    # A training run's frozen tensors are the base's, so it may well have been saved without them.
    holder = context.open(step.adapter.model_copy(update={"trainable_only": True})) if step.adapter else checkpoint
    known = DIALECTS if step.adapter else INSIDE_A_MODEL
    dialect = next((name for name, reader in known.items() if holder.tensors and reader.recognises(holder.tensors)), "")
    if not step.adapter and not any(map(is_adapter_tensor, holder.tensors)):
        raise NothingSelected("The source holds no LoRA factors. Say where they are with `adapter`.")
    config = AdapterConfig() if dialect == "kohya" else _config(holder, step, context)
    _require_mergeable(config, context)
    if sign := quantized_by(checkpoint):
        raise quantized(f"it has {sign}")
    if step.targets and dialect != "candle-lora":
        raise ConversionError("invalid_recipe", "`targets` is for candle-lora. This adapter's keys name their layers.")
    contents = Contents(holder.tensors, config, step, checkpoint.tensors, context.findings)
    adapter = known[dialect].read(contents) if dialect else Adapter([])
    _require_factors(adapter, holder, config)
    return Opened(adapter, dialect, config, _correction(config, checkpoint, step), holder.with_tensors({}))


def _config(holder: Checkpoint, step: LoraStep, context: StepContext) -> AdapterConfig:
    if step.adapter_config:
        config = AdapterConfig.parse(context.storage.require_file(step.adapter_config).read_json(), step.adapter_config)
    else:
        config = config_beside(holder, step.adapter_name)
    if step.alpha is None:
        return config
    if config.lora_alpha not in (None, step.alpha):
        text = f"`alpha` is {step.alpha:g}, and overrides the lora_alpha {config.lora_alpha:g} of the config."
        context.findings.warn("alpha_overridden", text)
    return config.model_copy(update={"lora_alpha": step.alpha})


def config_beside(holder: Checkpoint, adapter_name: str | None) -> AdapterConfig:
    file = find_adapter_config(holder.origin, adapter_name)
    if file is None:
        return _config_in_header(holder)
    if adapter_name and not any(key.adapter for key in map(parse_peft_key, holder.tensors) if key and not key.rest):
        _require_saved_here(adapter_name, holder.origin.folders[:1])
    return AdapterConfig.parse(file.read_json(), file.uri)


def _require_saved_here(adapter_name: str, folders: Sequence[Folder]) -> None:
    """Saved keys carry no adapter's name. PEFT saves `default` at the top, and each other in a folder of its name."""
    for folder in folders if adapter_name != "default" else ():
        inner = (folder.folder(name) for name in folder.folder_names if step_in(name) is None)  # not a run's saves
        others = {each.name: each.uri for each in inner if each and ADAPTER_CONFIG in each.file_names}
        if adapter_name in others:
            message = f"The adapter {adapter_name} is in a folder of its own, {others[adapter_name]}."
            raise ConversionError("invalid_recipe", f"{message} Give that as `adapter`.")
        if others:
            message = f"No adapter is named {adapter_name!r}. There is: {listing(['default', *others])}."
            raise ConversionError("tensor_not_found", message)


def _config_in_header(holder: Checkpoint) -> AdapterConfig:
    """As diffusers keeps it. A pipeline puts its component's name before each key."""
    text, where = holder.origin.metadata.get(_IN_THE_HEADER), f"The {_IN_THE_HEADER} of {holder.origin.source.uri}"
    if not isinstance(text, str):
        return AdapterConfig()
    document = parse_json_object(text.encode(errors="replace"), where)
    components = sorted({key.rpartition(".")[0] for key in document})
    if len(components) > 1:
        message = f"{where} is for several models: {listing(components)}. `keep` one's tensors in a file of their own,"
        raise ConversionError("ambiguous_input", f"{message} and give its settings as `adapter_config`.")
    return AdapterConfig.parse({key.rpartition(".")[2]: value for key, value in document.items()}, where)


def _require_mergeable(config: AdapterConfig, context: StepContext) -> None:
    if config.peft_type not in (None, "LORA"):
        raise ConversionError("unsupported_feature", f"The peft_type is {config.peft_type}. Only LORA can be merged.")
    for key, value in config.extras.items():
        if key in _UNMERGEABLE and (value or value == {}):
            message = f"An adapter with {key} cannot be merged: {_UNMERGEABLE[key]}. Serve it unmerged, with PEFT."
            raise ConversionError("unsupported_feature", message)
        if value and key not in _HARMLESS and (key.startswith("use_") or key.endswith("_config")):
            message = f"The adapter sets {key}, which is unknown here, and may not merge as plain LoRA does."
            context.findings.refuse("unknown_lora_variant", message, "unsupported_feature")


def quantized(evidence: str) -> ConversionError:
    message = f"The base is quantized ({evidence}). Put a `dequantize` step first, or use --dequantize."
    return ConversionError("unsupported_feature", message)


def _require_factors(adapter: Adapter, holder: Checkpoint, config: AdapterConfig) -> None:
    uri = holder.origin.source.uri
    saved = next(filter(None, map(holder.origin.beside, ADAPTER_FILES)), None)
    where = saved.uri if saved and saved.uri.startswith(uri) else uri
    whole = [(name, item.tensor) for name, item in adapter.replacements.items() if item.kind != "incidental"]
    if empty := [name for name, tensor in (*adapter.small_parts(), *whole) if not tensor.numel]:
        raise ungathered(where, empty)
    if adapter.updates or adapter.token_rows:
        return
    if not holder.tensors or (config.peft_type and not any(map(is_adapter_tensor, holder.tensors))):
        raise ConversionError("incomplete_checkpoint", f"{where} holds no LoRA factors. Save the adapter again.")
    message = f"{where} holds no factors of {listing(DIALECTS)}. It has {listing(holder.tensors, 3)}."
    raise ConversionError("unsupported_format", message)


def _correction(config: AdapterConfig, checkpoint: Checkpoint, step: LoraStep) -> Correction | None:
    start = str(config.init_lora_weights).lower()
    if start in _PLAIN_STARTS:
        return None
    subject = f"An adapter with init_lora_weights {start}"
    if not _BASE_CHANGING_START.fullmatch(start):
        message = f"{subject} is unknown here, and may need a changed base. Merge it with PEFT."
        raise ConversionError("unsupported_feature", message)
    if not step.adapter:
        if not checkpoint.origin.source.base:
            return None  # the weights beside the factors are the changed ones
        message = f"{subject} changed its base, and the weights here may be from before or after that."
        raise ConversionError("ambiguous_input", f"{message} Give the base as the source, and the run as `adapter`.")
    if start not in _CORRECTIONS:
        message = f"{subject} belongs to a changed base that cannot be made again from the original."
        advice = (
            "Have PEFT save it as plain LoRA (path_initial_model_for_weight_conversion), or merge into the changed "
            "base with an `adapter_config` whose init_lora_weights is true."
        )
        raise ConversionError("unsupported_feature", f"{message} {advice}")
    return _CORRECTIONS[start]
