"""What there is to know of a way to store quantized weights."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.quantization.layers import Decoded, Layer
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.tensors.dtypes import DType

Count = Annotated[int, Field(ge=1, le=2**40)]


class Method(NamedTuple):
    """A `quant_method` that can be read. Parts are named as a `Layer` names them."""

    settings: Callable[[Json], Any]  # reads the config's, and refuses a variant that `decode` would get wrong
    decode: Callable[[Layer, Any], Decoded]
    signs: tuple[str, ...]  # parts that only a quantized layer has
    notes: tuple[str, ...] = ()  # parts whose values `decode` needs at once
    outputs_first: bool = False  # it stores even GPT-2's [in, out] layers so


class Scheme(NamedTuple):
    """One that can be written."""

    encode: Callable[[str, LazyTensor], dict[str, LazyTensor]]  # a weight's name and values, to what is stored for it
    declare: Callable[[list[str], DType], Json]  # the plain modules and the dtype, to a quantization_config
    least_kept_change: float  # relative: weights that it gave mostly go back to their codes after a smaller one
    multiple_of: int = 1  # that both sizes of a weight must be
    takes_experts: bool = True  # where each is stored as a linear layer
    takes_inputs_first: bool = False  # GPT-2's layers, transposed
    takes_subclasses: bool = False  # of torch's linear layer
    loads_as_stored: bool = False  # transformers then casts no plain weight to the model's dtype
    loads_cut_weights: bool = False  # transformers can load it where a model has a rule that cuts a weight up
    splits_experts: bool = True  # transformers then wants some models' fused experts one by one
