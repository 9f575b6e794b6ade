"""What `inspect` says of the LoRA adapters in a checkpoint."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ckptforge.errors import tolerating
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.naming.adapter_config import AdapterConfig
from ckptforge_workers.naming.peft_keys import parse_peft_key
from ckptforge_workers.steps.lora.dialects import candle, loralib
from ckptforge_workers.steps.lora.opening import config_beside
from ckptforge_workers.tensors import working_dtype
from ckptforge_workers.tensors.passes import fetched_together


@dataclass(frozen=True)
class AdapterSummary:
    name: str | None  # where its tensors carry one
    kind: str
    modules: int
    ranks: list[int]  # each that some module has, as are the alphas
    alphas: list[float]  # empty where nothing records them
    base: str | None

    def __str__(self) -> str:
        named = f"{self.name}: " if self.name else ""
        base = f"for {self.base}" if self.base else "base not recorded"
        settings = f"rank {_span(self.ranks)}, alpha {_span(self.alphas)}"
        return f"{named}{self.kind}, {settings}, on {self.modules:,} module{'s' * (self.modules != 1)}, {base}"


def summarize_adapters(checkpoint: Checkpoint) -> list[AdapterSummary]:
    rows: dict[str | None, dict[str, int]] = defaultdict(dict)  # of each adapter's first factors, by module
    kohya = []
    for name, tensor in checkpoint.tensors.items():
        if (key := parse_peft_key(name)) and key.role in ("a", "embedding_a") and tensor.ndim > 1:
            rows[key.adapter][key.module] = tensor.shape[0]
        elif name.endswith(".lora_down.weight") and tensor.ndim > 1:
            kohya.append(tensor.shape[0])
    if not rows:
        tensors = checkpoint.tensors
        if unnamed := candle.ranks(tensors) if candle.recognises(tensors) else loralib.ranks(tensors):
            rows[None] = unnamed
    summaries = [_with_config(checkpoint, name, rows[name]) for name in rows]
    return summaries + ([_kohya(checkpoint, kohya)] if kohya else [])


def _with_config(checkpoint: Checkpoint, name: str | None, rows: dict[str, int]) -> AdapterSummary:
    config = AdapterConfig()
    with tolerating("invalid_recipe", "ambiguous_input"):  # it is elsewhere, or for several models
        config = config_beside(checkpoint, name)
    # A factor of stacked experts has the rows of them all.
    ranks = ((config.rank_of(module) if ".experts" in module else None) or count for module, count in rows.items())
    alphas = (alpha for module in rows if (alpha := config.alpha_of(module)) is not None)
    kind = "rs" * config.use_rslora + ("DoRA" if config.use_dora else "LoRA")
    base = config.base_model_name_or_path or None
    return AdapterSummary(name, kind, len(rows), sorted(set(ranks)), sorted(set(alphas)), base)


def _kohya(checkpoint: Checkpoint, ranks: list[int]) -> AdapterSummary:
    header = checkpoint.origin.metadata
    stated = (str(header.get(key)) for key in ("ss_network_alpha", "ss_conv_alpha"))
    alphas = {float(text) for text in stated if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text)}
    own = [tensor for name, tensor in checkpoint.tensors.items() if name.endswith(".alpha") and tensor.numel == 1]
    if own and not alphas:  # LyCORIS leaves the header empty
        readings = fetched_together(own).items()
        values = (float(reading.numbers(working_dtype(tensor.dtype))[0]) for tensor, reading in readings)
        alphas = set(filter(math.isfinite, values))
    base = header.get("ss_sd_model_name")
    return AdapterSummary(None, "LoRA", len(ranks), sorted(set(ranks)), sorted(alphas), str(base) if base else None)


def _span(values: Iterable[float]) -> str:
    ordered = [f"{value:g}" for value in values]
    return f"{ordered[0]} to {ordered[-1]}" if len(ordered) > 2 else " and ".join(ordered) or "not recorded"
