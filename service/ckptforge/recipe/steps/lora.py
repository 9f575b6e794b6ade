"""Steps that add an adapter to its base, or take it out again."""

from typing import Literal

from ckptforge.recipe.fields import Location, Number
from ckptforge.recipe.source import SourceField
from ckptforge.recipe.steps.base import Step, example
from ckptforge.schemas.fields import Name


class LoraStep(Step):
    adapter: SourceField | None = None
    """The adapter's folder or file. Default: the factors inside the source."""
    scale: Number = 1.0
    """Multiplies the adapter's effect."""
    alpha: Number | None = None
    """lora_alpha, for an adapter that does not record it."""
    adapter_name: Name | None = None
    """Which adapter to use when the source holds several."""
    adapter_config: Location | None = None
    """An adapter_config.json to use in place of the one beside the factors."""
    targets: dict[Name, Name] | None = None
    """For candle-lora: the base tensor of each numbered layer."""


class MergeLora(LoraStep):
    """Add a LoRA adapter's change to the base weights."""

    model_config = example(op="merge_lora", adapter="s3://runs/exp7/adapter")
    op: Literal["merge_lora"]


class UnmergeLora(LoraStep):
    """Subtract a merged LoRA adapter's change."""

    model_config = example(op="unmerge_lora", adapter="s3://runs/exp7/adapter")
    op: Literal["unmerge_lora"]
