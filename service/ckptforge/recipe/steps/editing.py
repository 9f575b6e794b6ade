"""Steps that select, rename and retype tensors."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from ckptforge.recipe.fields import Dtype, Regex
from ckptforge.recipe.steps.base import Step, example
from ckptforge.schemas.fields import Name


class Keep(Step):
    """Keep only the tensors whose names match."""

    model_config = example(op="keep", match=r"^model\.connector\.")
    op: Literal["keep"]
    match: Regex
    """A regular expression, searched for in each name."""


class Drop(Step):
    """Leave out the tensors whose names match."""

    model_config = example(op="drop", match=r"inner_attn\.layout$")
    op: Literal["drop"]
    match: Regex
    """A regular expression, searched for in each name."""


class Rename(Step):
    """Rewrite all names at once."""

    model_config = example(op="rename", match=r"\.gamma$", to=".weight")
    op: Literal["rename"]
    match: Regex
    """A regular expression, searched for in each name."""
    to: Annotated[str, Field(max_length=1000)]
    r"""What replaces each match; \1 stands for the first group."""


class StripPrefix(Step):
    """Remove a prefix, once, from the names that have it."""

    model_config = example(op="strip_prefix", prefix="model.")
    op: Literal["strip_prefix"]
    prefix: Name
    """Literal text, usually ending in a dot."""


class Cast(Step):
    """Write float tensors in another dtype. This wins over the output's dtype."""

    model_config = example(op="cast", dtype="float32", match="norm")
    op: Literal["cast"]
    dtype: Dtype
    """The dtype to write."""
    match: Regex | None = None
    """A regular expression that selects tensors. Default: every float tensor."""


class SetConfig(Step):
    """Set fields of config.json."""

    model_config = example(op="set_config", values={"rope_parameters.factor": 4.0})
    op: Literal["set_config"]
    values: Annotated[dict[Name, JsonValue], Field(min_length=1)]
    """New values by dotted key."""
