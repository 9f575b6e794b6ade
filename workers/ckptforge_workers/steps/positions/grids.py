"""Tables with one row for each patch of an image."""

import math
from functools import partial
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.positions import InterpolatePositions
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.model import family_of
from ckptforge_workers.description.sections import Section, as_pair, section_at, section_of
from ckptforge_workers.description.view import View
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.positions.processors import Pair, with_image_size, with_image_tokens
from ckptforge_workers.steps.positions.resampling import resample
from ckptforge_workers.steps.positions.tables import LENGTH_FIELDS, Table, described_as, followers

_GRID_TOKENS = ("cls_token", "dist_token", "distillation_token", "reg_token")
_PATCH_LAYERS = ("patch_embed.proj", "patch_embeddings.projection", "patch_embedding", "conv1")
_TOKENS_LAST = "positional_embedding_vlm"  # Llama 4 puts its class token after the patches
_MOST_TOKEN_ROWS = 16  # more than any model's class and register tokens; past it the grid is likelier to be wrong


def resize_grid(
    view: View, result: Checkpoint, table: Table, step: InterpolatePositions, context: StepContext
) -> Checkpoint:
    source, findings = view.checkpoint, context.findings
    section, sized_alike = _described(view, table) or (section_of(source.config, table.name, "vision_config"), [])
    _require_plain_grid(source, table, section)
    pixels, patch = _configured_pixels(section), _patch_size(source, table, section)
    old = step.from_grid or (_over(pixels, patch) if pixels and patch else _square_grid(source, table, step))
    tokens = _token_rows(table, old, step.prefix_rows)
    patch = patch or (as_pair(list(_over(pixels, old))) if pixels else None)
    new = step.grid or _grid_of_image(table, step.image_size, patch)
    table.require_room_for(tokens + math.prod(new))
    if new[0] != new[1] and old[0] == old[1] and section.model_type and not section.traits.any_grid:
        message = f"A {section.model_type} model is only known to run with a square grid, and {_spelled(new)} is none."
        findings.refuse("unloadable", message, "unsupported_feature")
    method = step.method or "bicubic"
    by_default = table.name.rpartition(".")[2] == "pos_embed" or section.traits.antialiased
    antialias = method != "nearest" and (by_default if step.antialias is None else step.antialias)
    facts = {"from": list(old), "to": list(new), "prefix_rows": tokens, "method": method, "antialias": antialias}
    context.details[table.name] = facts
    if new != old:
        for each in (table, *followers(view, table, sized_alike)):
            resized = partial(resample, each.name, old=old, new=new, method=method, align_corners=step.align_corners)
            if each.name.endswith(_TOKENS_LAST) and step.prefix_rows is None and tokens:
                cells, suffix = each.cut(math.prod(old))
                result = each.replaced(result, resized(cells, antialias=antialias), suffix)
            else:
                prefix, cells = each.cut(tokens)
                result = each.replaced(result, prefix, resized(cells, antialias=antialias))
        change = f"{table.name} went from {_spelled(old)} to {_spelled(new)} patches."
        findings.warn("new_positions", f"{change} The new positions need fine-tuning.")
    if patch is None:
        if CONFIG in source.files:
            message = f"The patch size is unknown, so the image size in {CONFIG} and the preprocessor cannot follow."
            findings.refuse("stale_settings", message)
        return result
    size = (new[0] * patch[0], new[1] * patch[1])
    result = section.updated(result, _size_fields(section, size))
    result = with_image_tokens(source, result, old, new, findings)
    return with_image_size(result, size, findings)


def _described(view: View, table: Table) -> tuple[Section, list[str]] | None:
    """The section whose image_size sizes the table, and all that it sizes."""
    live = described_as(view, table)
    for path, size in sizes.filled(view.model).items() if view.model and live else ():
        if view.model and path[-1] == "image_size" and as_pair(size):
            larger = sizes.following(
                view.model, {path: [2 * edge for edge in size] if isinstance(size, list) else 2 * size}
            )
            if live in larger:
                return section_at(family_of(view.model.config).fields, path[:-1]), list(larger)
    return None


def _spelled(pair: Pair) -> str:
    return f"{pair[0]}x{pair[1]}"


def _over(size: Pair, divisor: Pair) -> Pair:
    return size[0] // divisor[0], size[1] // divisor[1]


def _require_plain_grid(checkpoint: Checkpoint, table: Table, section: Section) -> None:
    if not section.describes_images and any(field in section.fields for field in LENGTH_FIELDS):
        message = f"{table.name} holds a sequence's positions, not an image's. Give `length` instead."
        raise ConversionError("shape_mismatch", message)
    if relative := next((name for name in checkpoint.tensors if name.endswith("relative_position_bias_table")), None):
        message = f"{relative} also depends on the image size, and relative position tables cannot be resized."
        raise ConversionError("unsupported_feature", message)
    if (detection := f"{table.module}detection_tokens") in checkpoint.tensors:
        message = f"{table.name} ends in rows for {detection}. That model resizes the table for each image by itself."
        raise ConversionError("unsupported_feature", f"{message} Change `size` in its preprocessor instead.")


def _timm_input_size(section: Section) -> list[Any] | None:
    """Channels, height and width."""
    pretrained = section.fields.get("pretrained_cfg")
    size = pretrained.get("input_size") if isinstance(pretrained, dict) else None
    return size if isinstance(size, list) and len(size) == 3 else None


def _configured_pixels(section: Section) -> Pair | None:
    return as_pair(section.fields.get("image_size")) or as_pair((_timm_input_size(section) or [])[1:])


def _patch_size(checkpoint: Checkpoint, table: Table, section: Section) -> Pair | None:
    kernels = (checkpoint.tensors.get(f"{table.module}{layer}.weight") for layer in _PATCH_LAYERS)
    sizes = (as_pair(list(kernel.shape[2:])) for kernel in kernels if kernel)
    # A 1x1 kernel follows a convolutional stem, whose stride no tensor shows.
    return as_pair(section.fields.get("patch_size")) or next((size for size in sizes if size != (1, 1)), None)


def _square_grid(checkpoint: Checkpoint, table: Table, step: InterpolatePositions) -> Pair:
    siblings = (checkpoint.tensors.get(table.module + name) for name in _GRID_TOKENS)
    tokens = sum(sibling.numel // table.width for sibling in siblings if sibling)
    tokens = tokens or int(f"{table.module}class_embedding" in checkpoint.tensors)
    for prefix in (tokens, 0) if step.prefix_rows is None else (step.prefix_rows,):
        side = math.isqrt(max(0, table.rows - prefix))
        if side and prefix + side**2 == table.rows:
            return side, side
    message = f"No config gives the grid of {table.name}, and its {table.rows:,} rows do not make a square one."
    raise ConversionError("ambiguous_input", f"{message} Give the old height and width, in patches, as `from_grid`.")


def _token_rows(table: Table, grid: Pair, given: int | None) -> int:
    spare = table.rows - math.prod(grid)
    if 0 in grid or spare < 0 or given not in (None, spare):
        wanted = f"a {_spelled(grid)} grid" + (f" after {given:,} prefix_rows" if given else "")
        message = f"{table.name} has {table.rows:,} rows, which is not {wanted}."
        raise ConversionError("shape_mismatch", f"{message} Check `from_grid` and `prefix_rows`.")
    if given is None and spare > _MOST_TOKEN_ROWS:
        message = f"{table.name} has {spare:,} rows beyond a {_spelled(grid)} grid, too many for class tokens."
        raise ConversionError("ambiguous_input", f"{message} Give `from_grid`, or `prefix_rows` if they come first.")
    return spare


def _grid_of_image(table: Table, image_size: int | Pair | None, patch: Pair | None) -> Pair:
    assert image_size
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if patch is None:
        message = f"Nothing says how large a patch of {table.name} is. Give `grid` instead of `image_size`."
        raise ConversionError("ambiguous_input", message)
    if size[0] % patch[0] or size[1] % patch[1]:
        message = f"image_size {_spelled(size)} is not a multiple of the {_spelled(patch)} patches of {table.name}."
        raise ConversionError("shape_mismatch", f"{message} Choose one that is.")
    return _over(size, patch)


def _size_fields(section: Section, size: Pair) -> dict[str, Any]:
    fields, values = section.fields, dict[str, Any]()
    timm_size = _timm_input_size(section)
    # A tower's config leaves image_size out while it is the default.
    if "image_size" in fields or (section.describes_images and not timm_size):
        is_pair = size[0] != size[1] or isinstance(fields.get("image_size"), list)
        values["image_size"] = list(size) if is_pair else size[0]
    if timm_size:
        pretrained, arguments = fields["pretrained_cfg"], fields.get("model_args")
        sizes = {key: [timm_size[0], *size] for key in ("input_size", "test_input_size") if pretrained.get(key)}
        values["pretrained_cfg"] = pretrained | sizes
        values["model_args"] = (arguments if isinstance(arguments, dict) else {}) | {"img_size": list(size)}
    return values
