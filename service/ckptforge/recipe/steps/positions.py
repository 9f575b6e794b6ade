"""Steps that change position tables."""

from typing import Literal, Self

from pydantic import model_validator

from ckptforge.recipe.fields import Names, Positive
from ckptforge.recipe.steps.base import Step, example
from ckptforge.schemas.fields import Count

_LENGTH_METHODS = ("tile", "linear", "nearest", "interleave")
_GRID_METHODS = ("bicubic", "bilinear", "nearest")


class InterpolatePositions(Step):
    """Resize a learned position table to a new length or image size. Side files follow."""

    model_config = example(op="interpolate_positions", length=2048, method="linear")
    op: Literal["interpolate_positions"]
    length: Positive | None = None
    """Usable positions of a text table."""
    grid: tuple[Positive, Positive] | None = None
    """Height and width of an image table, in patches."""
    image_size: Positive | tuple[Positive, Positive] | None = None
    """The same in pixels: one number, or height and width."""
    method: Literal["tile", "linear", "nearest", "interleave", "bicubic", "bilinear"] | None = None
    """Default: tile for a length, bicubic for an image."""
    tensors: Names | None = None
    """The table's exact name, or several. Default: found by name."""
    prefix_rows: Count | None = None
    """Leading rows that are copied as they are. Default: from the config."""
    from_grid: tuple[Positive, Positive] | None = None
    """The old grid, when no config gives it."""
    align_corners: bool = False
    """As in torch.nn.functional.interpolate."""
    antialias: bool | None = None
    """For images. Default: what the model's own library does."""

    @model_validator(mode="after")
    def _is_one_kind_of_table(self) -> Self:
        if sum(size is not None for size in (self.length, self.grid, self.image_size)) != 1:
            raise ValueError("give exactly one of length, grid and image_size")
        kind, methods = ("length", _LENGTH_METHODS) if self.length else ("grid or image_size", _GRID_METHODS)
        if self.method not in (None, *methods):
            raise ValueError(f"method {self.method} does not go with {kind}; use one of {', '.join(methods)}")
        if self.length and (self.antialias or self.from_grid):
            raise ValueError("antialias and from_grid go with grid or image_size, not with length")
        blends = (self.method or methods[0]) in ("linear", "bilinear", "bicubic")
        if not blends and (self.align_corners or self.antialias):
            raise ValueError("align_corners and antialias need method linear, bilinear or bicubic")
        return self


class ShiftPositions(Step):
    """Change how many reserved rows come before position 0."""

    model_config = example(op="shift_positions", from_offset=2, to_offset=0)
    op: Literal["shift_positions"]
    from_offset: Count
    """Reserved rows in the source."""
    to_offset: Count
    """Reserved rows in the result; they are zeros."""
    tensors: Names | None = None
    """The table's exact name, or several. Default: found by name."""
