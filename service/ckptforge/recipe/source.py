"""Where a checkpoint comes from."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ckptforge.recipe.fields import Location
from ckptforge.schemas.fields import Count, Model, Name


def _long_form(value: Any) -> Any:
    return {"uri": value} if isinstance(value, str | os.PathLike) else value


class Source(Model):
    """A checkpoint to read. Its format is detected from the content."""

    uri: Location
    """A file or a folder: a path, s3:// or hf://."""
    checkpoint: Count | Literal["latest", "all"] | None = None
    """In a run folder with several saves, such as checkpoint-N: a step's number, `latest`, or for a batch `all`."""
    tag: Name | None = None
    """The DeepSpeed tag. Default: the one that `latest` names, else the only one."""
    key: Name | None = None
    """The dotted key of the state dict in a wrapper. Default: `state_dict`, else the only candidate."""
    weights: Literal["master", "module"] = "master"
    """DeepSpeed's float32 master weights, or the module's copy in training precision."""
    base: "SourceField | None" = None
    """Gives what the checkpoint left out: frozen tensors, config, tokenizer. It never overrides."""
    trainable_only: bool = False
    """Leave frozen tensors out, on purpose."""


SourceField = Annotated[Source, BeforeValidator(_long_form, json_schema_input_type=Location | Source)]
Source.model_rebuild()
