"""Steps into quantized weights, and out of them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ckptforge.recipe.fields import Dtype, Regex, one_or_many
from ckptforge.recipe.steps.base import Step, example
from ckptforge.schemas.fields import Model

SchemeName = Literal["fp8_dynamic", "fp8_block", "nf4"]
Patterns = Annotated[list[Regex], Field(max_length=1000), BeforeValidator(one_or_many)]


class LoadedAs(Model):
    """How bitsandbytes quantized a model as a run loaded it."""

    scheme: Literal["nf4", "fp4", "int8"]
    """bnb_4bit_quant_type, or int8 for load_in_8bit."""
    match: Annotated[Patterns, Field(min_length=1)]
    """Regular expressions that select the weights that it quantized."""
    double_quant: bool = False
    """bnb_4bit_use_double_quant."""
    dtype: Dtype | None = None
    """The dtype that the model was loaded in. Default: as stored."""


class Dequantize(Step):
    """Turn quantized weights into plain ones."""

    model_config = example(op="dequantize")
    op: Literal["dequantize"]
    dtype: Dtype | None = None
    """For every float tensor. Default: the config's."""
    loaded_as: LoadedAs | None = None
    """For a source that is stored unquantized: gives the weights that a QLoRA run had of it."""


class Quantize(Step):
    """Quantize the linear layers, and say so in the config."""

    model_config = example(op="quantize", scheme="fp8_dynamic")
    op: Literal["quantize"]
    scheme: SchemeName
    """FP8 with a scale for each row, FP8 in blocks of 128 by 128, or bitsandbytes' NF4."""
    ignore: Patterns = Field(default_factory=list)
    """Regular expressions for more layers to leave plain. The head, embeddings, routers and towers always are."""
