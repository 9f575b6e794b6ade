"""Every step that a recipe can name."""

from typing import Annotated, get_args

from pydantic import Field

from ckptforge.recipe.steps import editing, lora, positions, quantization, surgery
from ckptforge.recipe.steps.base import Step

_Steps = (
    lora.MergeLora
    | lora.UnmergeLora
    | quantization.Dequantize
    | quantization.Quantize
    | positions.InterpolatePositions
    | positions.ShiftPositions
    | surgery.DensifyBlockdiag
    | surgery.UnsplitFrozen
    | surgery.SplitFrozen
    | surgery.ResizeVocab
    | surgery.Fuse
    | surgery.Split
    | surgery.FoldNorm
    | surgery.Graft
    | surgery.Average
    | surgery.StandardNames
    | editing.Keep
    | editing.Drop
    | editing.Rename
    | editing.StripPrefix
    | editing.Cast
    | editing.SetConfig
)
AnyStep = Annotated[_Steps, Field(discriminator="op")]
STEP_BY_OP: dict[str, type[Step]] = {get_args(step.model_fields["op"].annotation)[0]: step for step in get_args(_Steps)}
