"""Steps that change a model's structure."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ckptforge.recipe.fields import Names, Number, Positive, Regex
from ckptforge.recipe.source import SourceField
from ckptforge.recipe.steps.base import Step, example
from ckptforge.schemas.fields import Model, Name

Parts = Annotated[list[Name], Field(min_length=2)]


class DenseShape(Model):
    """The true size of layers that were padded to fill their blocks."""

    match: Regex
    """A regular expression, searched for in the output name."""
    shape: tuple[Positive, Positive]
    """Output and input features."""


class DensifyBlockdiag(Step):
    """Turn block-diagonal and Monarch weights into ordinary matrices."""

    model_config = example(op="densify_blockdiag")
    op: Literal["densify_blockdiag"]
    match: Regex | None = None
    """Selects the weights. Default: BERT's and M2-BERT's MLP, and Monarch factors."""
    shapes: list[DenseShape] = Field(default_factory=list)
    """Crops padded layers; the first match wins."""


class UnsplitFrozen(Step):
    """Join the frozen and trainable rows of embeddings and heads."""

    model_config = example(op="unsplit_frozen")
    op: Literal["unsplit_frozen"]


class SplitFrozen(Step):
    """Cut embeddings and heads into frozen and trainable rows."""

    model_config = example(op="split_frozen", tensors=["model.embed_tokens.weight"], at=32000)
    op: Literal["split_frozen"]
    tensors: Names
    """Exact names of the weights to cut."""
    at: int
    """The first trainable row."""
    style: Literal["frozen_trainable", "additional"] = "frozen_trainable"
    """How the halves are named: as in Higgs Audio, or as in IDEFICS."""


class ResizeVocab(Step):
    """Change the number of rows in the embedding and the head."""

    model_config = example(op="resize_vocab", multiple_of=64)
    op: Literal["resize_vocab"]
    size: Positive | None = None
    """The new vocabulary size."""
    multiple_of: Positive | None = None
    """Round the present size up to a multiple of this."""
    init: Literal["mean", "zeros"] = "mean"
    """What new rows hold."""

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if (self.size is None) == (self.multiple_of is None):
            raise ValueError("give exactly one of size and multiple_of")
        return self


class Fuse(Step):
    """Stack sibling linear layers into one."""

    model_config = example(op="fuse", parts=["q_proj", "k_proj", "v_proj"], into="qkv_proj")
    op: Literal["fuse"]
    parts: Parts
    """The modules to stack, in order."""
    into: Name
    """The new module."""

    @model_validator(mode="after")
    def _parts_differ(self) -> Self:
        _require_distinct(self.parts)
        return self


class Split(Step):
    """Cut a fused linear layer into its parts."""

    model_config = example(op="split", fused="qkv_proj", parts=["q_proj", "k_proj", "v_proj"])
    op: Literal["split"]
    fused: Name
    """The module to cut."""
    parts: Parts
    """The new modules, in order."""
    sizes: list[Positive] | None = None
    """Rows of each part. Default: from the config's head counts, else equal shares."""

    @model_validator(mode="after")
    def _has_a_size_for_each_part(self) -> Self:
        _require_distinct(self.parts)
        if self.sizes is not None and len(self.sizes) != len(self.parts):
            raise ValueError("sizes must have one entry for each of parts")
        return self


class FoldNorm(Step):
    """Move each RMSNorm's scale into the linear layers that it feeds."""

    model_config = example(op="fold_norm")
    op: Literal["fold_norm"]


class Graft(Step):
    """Replace tensors with another checkpoint's."""

    model_config = example(op="graft", donor="s3://runs/connector", match=r"^model\.connector\.")
    op: Literal["graft"]
    donor: SourceField
    """The checkpoint that gives tensors."""
    match: Regex | None = None
    """Selects the donor's tensors. Default: all."""
    prefix: str = ""
    """Put before each of the donor's names."""
    add: bool = False
    """Allow names that the target lacks."""


class Average(Step):
    """Take the weighted mean of the source and other checkpoints."""

    model_config = example(op="average", others=["s3://runs/exp7/checkpoint-400"], weights=[2, 1])
    op: Literal["average"]
    others: Annotated[list[SourceField], Field(min_length=1, max_length=100)]
    """The other checkpoints."""
    weights: list[Number] | None = None
    """One for each checkpoint, the source first; divided by their sum. Default: equal."""

    @model_validator(mode="after")
    def _has_a_weight_for_each_checkpoint(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.others) + 1:
            raise ValueError("weights must have one entry for the source and one for each of others")
        if self.weights is not None and not 0 < abs(sum(self.weights)) < math.inf:
            raise ValueError("weights must add up to a finite number other than zero")
        return self


class StandardNames(Step):
    """Turn transformers' in-memory names into those that save_pretrained writes."""

    model_config = example(op="standard_names")
    op: Literal["standard_names"]


def _require_distinct(parts: list[str]) -> None:
    if len(set(parts)) != len(parts):
        raise ValueError("parts names a module twice")
