"""Tokenizers and preprocessors, which must make inputs of the size that the new table takes."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.storage.file_names import CONFIG, SENTENCE_MODULES, TOKENIZER_CONFIG
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.sections import as_count, as_pair
from ckptforge_workers.findings import Findings

Pair = tuple[int, int]
Place = tuple[str, ...]  # a file, then the keys that lead to a mapping in it

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_IMAGE_PROCESSORS = ((_PREPROCESSOR,), (_PROCESSOR, "image_processor"))
_FEATURE_EXTRACTORS = ((_PREPROCESSOR,), (_PROCESSOR, "feature_extractor"))
_TEXT_LIMITS = {
    ("sentence_bert_config.json",): "max_seq_length",
    ("tokenizer.json", "truncation"): "max_length",
    (TOKENIZER_CONFIG,): "max_length",
}
_OTHER_LIMITS = {
    ("tokenizer.json", "padding", "strategy"): "Fixed",
    ("generation_config.json",): "max_length",
    (CONFIG,): "max_length",
}
_NOT_FOLLOWED = ("image_grid_pinpoints", "mm_tokens_per_image")
_TOKEN_COUNTS = ("image_seq_length", "num_image_tokens")
_FRAMES_PER_POSITION = 2  # the stride of Whisper's second convolution


def _edited(checkpoint: Checkpoint, places: Iterable[Place], change: Callable[[Place, Json], Json]) -> Checkpoint:
    """Give each mapping that exists the new values that `change` returns for it."""
    for place in places:
        document = checkpoint.json(place[0])
        fields: Any = document
        for key in place[1:]:
            fields = fields.get(key) if isinstance(fields, dict) else None
        if document and isinstance(fields, dict) and (values := change(place, fields)):
            fields.update(values)
            checkpoint = checkpoint.with_json(place[0], document)
    return checkpoint


def with_token_limit(checkpoint: Checkpoint, old: int, new: int) -> Checkpoint:
    def model_limit(_: Place, fields: Json) -> Json:
        return {"model_max_length": new} if "model_max_length" in fields else {}

    def chosen_limit(place: Place, fields: Json) -> Json:
        """A limit below the table's length was somebody's choice, and stays as long as it fits.

        But sentence-transformers cuts every text there without a word, so a longer table would be of no use.
        """
        field = (_TEXT_LIMITS | _OTHER_LIMITS)[place]
        limit = as_count(fields.get(field))
        cuts_silently = new > old and place in _TEXT_LIMITS and SENTENCE_MODULES in checkpoint.files
        return {field: new} if limit and (limit == old or limit > new or cuts_silently) else {}

    checkpoint = _edited(checkpoint, [(TOKENIZER_CONFIG,)], model_limit)
    return _edited(checkpoint, _TEXT_LIMITS | _OTHER_LIMITS, chosen_limit)


def with_audio_length(checkpoint: Checkpoint, positions: int, findings: Findings) -> Checkpoint:
    def change(place: Place, fields: Json) -> Json:
        hop, rate = as_count(fields.get("hop_length")), as_count(fields.get("sampling_rate"))
        if not (hop and rate and "chunk_length" in fields):
            return {}
        frames = positions * _FRAMES_PER_POSITION
        seconds, rest = divmod(frames * hop, rate)
        if rest:
            message = f"{place[0]} counts whole seconds, and {positions:,} positions are {frames * hop / rate:g}."
            findings.refuse("stale_settings", f"{message} Choose a length that is a whole number of them.")
            return {}
        values = {"chunk_length": seconds, "n_samples": frames * hop, "nb_max_frames": frames}
        return {field: value for field, value in values.items() if field in fields}

    return _edited(checkpoint, _FEATURE_EXTRACTORS, change)


def with_image_tokens(source: Checkpoint, result: Checkpoint, old: Pair, new: Pair, findings: Findings) -> Checkpoint:
    """How many tokens a vision-language model gives to one image."""
    config = source.config
    for field in _NOT_FOLLOWED:
        if config.get(field) and new != old:
            findings.refuse("stale_settings", f"{field} in {CONFIG} depends on the image size, and cannot follow it.")
    if tokens := as_count(config.get("image_seq_length")):
        ratio = config.get("downsample_ratio")  # InternVL's
        factor = round(1 / ratio) if isinstance(ratio, float) and 0 < ratio < 1 else 1
        tokens += _merged(new, factor) - math.prod(old) // factor**2
        result = _edited(result, [(CONFIG,)], lambda *_: {"image_seq_length": tokens})
    # PaliGemma's processor keeps a count of its own. Gemma 3's counts pooled patches, and so differs.
    before, after = {"image_seq_length": math.prod(old)}, {"image_seq_length": math.prod(new)}
    if not config.get("mm_tokens_per_image"):
        result = _edited(result, _IMAGE_PROCESSORS, lambda _, fields: after if before.items() <= fields.items() else {})
        result = _edited(result, [(_PROCESSOR,)], lambda _, fields: _token_counts(fields, old, new))
    if side := as_count(config.get("scale_factor")):  # Idefics3's and SmolVLM's
        merged = {"image_seq_len": _merged(new, side)}
        result = _edited(result, [(_PROCESSOR,)], lambda _, fields: merged if "image_seq_len" in fields else {})
    if side := as_count(config.get("downsample_factor")):  # Cohere2's `patch_size` counts the tokens along a tile
        was, now = {"patch_size": old[0] // side}, {"patch_size": math.isqrt(_merged(new, side))}
        result = _edited(result, _IMAGE_PROCESSORS, lambda _, fields: now if was.items() <= fields.items() else {})
    return result


def _merged(grid: Pair, factor: int) -> int:
    """The number of tokens, where each square of patches becomes one."""
    if grid[0] % factor or grid[1] % factor:
        message = f"The model merges {factor}x{factor} patches into a token. Choose a grid that is a multiple."
        raise ConversionError("shape_mismatch", message)
    return math.prod(grid) // factor**2


def _token_counts(fields: Json, old: Pair, new: Pair) -> Json:
    """A processor's old count shows how many patches make a token."""
    counts = {field: count for field in _TOKEN_COUNTS if (count := as_count(fields.get(field)))}
    factors = {field: math.isqrt(math.prod(old) // count) for field, count in counts.items()}
    return {field: _merged(new, side) for field, side in factors.items() if counts[field] * side**2 == math.prod(old)}


def with_image_size(checkpoint: Checkpoint, size: Pair, findings: Findings) -> Checkpoint:
    def change(place: Place, fields: Json) -> Json:
        # The field that fixes what the model sees. Where that is a crop or a tile, `size` keeps its proportion.
        crops = fields.get("do_center_crop", fields.get("crop_size"))
        final = "crop_size" if crops else "max_image_size" if fields.get("max_image_size") else "size"
        old = _extent(fields.get(final))
        if old is None:
            message = f"{place[0]} has no `{final}` in a known form, so it would not give {size[0]}x{size[1]} pixels."
            findings.refuse("stale_settings", message)
            return {}
        values = {final: _in_form_of(fields[final], size)}
        if final != "size" and (before := _extent(fields.get("size"))):
            height, width = (round(edge * to / was) for edge, to, was in zip(before, size, old, strict=True))
            # One edge for both directions has to leave room for the crop's longer side.
            if _single_edge(fields["size"]):
                height = width = max(height, width)
            values["size"] = _in_form_of(fields["size"], (height, width))
        return values

    def tile(_: Place, fields: Json) -> Json:
        """Aya Vision's processor counts tokens by it."""
        return {"img_size": size[0]} if as_count(fields.get("img_size")) else {}

    return _edited(_edited(checkpoint, _IMAGE_PROCESSORS, change), [(_PROCESSOR,)], tile)


def _single_edge(form: Any) -> str | None:
    edges = ("shortest_edge", "longest_edge") if isinstance(form, dict) and not form.get("height") else ()
    return next((edge for edge in edges if form.get(edge)), None)


def _extent(form: Any) -> Pair | None:
    if edge := _single_edge(form):
        return as_pair(form[edge])
    return as_pair([form.get("height"), form.get("width")] if isinstance(form, dict) else form)


def _in_form_of(form: Any, size: Pair) -> Any:
    height, width = size
    if isinstance(form, list):
        return [height, width]
    if height == width and isinstance(form, int):
        return height
    if height == width and (edge := _single_edge(form)):
        longest = as_count(form.get("longest_edge"))  # beside a shortest edge it is a cap, which must leave room
        return form | ({"longest_edge": max(longest, height)} if longest else {}) | {edge: height}
    return {"height": height, "width": width}
