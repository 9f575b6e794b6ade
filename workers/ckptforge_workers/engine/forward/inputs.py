"""Random inputs as large as a model's config says that it takes."""

import inspect
from typing import Any

import torch

from ckptforge_workers.description.families import traits_of

Inputs = dict[str, torch.Tensor]

_UNBOUNDED_TOKENS = 128  # for rotary and relative positions, where no table can be too short
_SHORT_TOKENS = 8
_DEFAULT_PIXELS = 224
_AUDIO_SAMPLES, _AUDIO_FRAMES = 16_000, 200
_LENGTH_FIELDS = ("max_target_positions", "max_position_embeddings")
_SIDED_LENGTH_FIELDS = {False: "max_encoder_position_embeddings", True: "max_decoder_position_embeddings"}
_FEATURE_FIELDS = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
_AUDIO = ("input_features", "input_values")


def _first(config: Any, fields: tuple[str, ...]) -> Any:
    return next(filter(None, (getattr(config, field, None) for field in fields)), None)


def _pair(size: Any) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


class Sampler:
    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        self._accepted = inspect.signature(model.forward).parameters.keys()
        self._random = torch.Generator().manual_seed(0)
        self._encoder_config = _first(self._config, ("encoder",)) or self._config
        self._image_token = _first(self._config, ("image_token_id", "image_token_index"))

    @property
    def untried_audio(self) -> bool:
        return self._model.main_input_name == "input_ids" and hasattr(self._config, "audio_config")

    def full(self) -> Inputs:
        inputs = self._inputs(full=True)
        if self._config.is_encoder_decoder and "decoder_input_ids" in self._accepted:
            text = self._config.get_text_config(decoder=True)
            inputs["decoder_input_ids"] = self._tokens(text, self._length(decoder=True))
        if "MultipleChoice" in type(self._model).__name__:
            inputs = {name: value[None] for name, value in inputs.items()}
        return inputs

    def prompt(self) -> Inputs:
        """Short, so that the position table has room for what is generated."""
        return self._inputs(full=False)

    def _inputs(self, *, full: bool) -> Inputs:
        inputs = self._audio() or self._image()
        decodes_only = self._config.is_encoder_decoder and self._model.main_input_name != "input_ids"
        if "input_ids" not in self._accepted or decodes_only:
            return inputs
        text = self._encoder_config.get_text_config()
        placeholders = self._placeholders(inputs)
        length = self._length(decoder=False)
        length = length if full else min(_SHORT_TOKENS, max(1, length // 2))
        tokens = self._tokens(text, max(length, placeholders + 2) if full and placeholders else length + placeholders)
        if placeholders:
            tokens[0, 1 : 1 + placeholders] = self._image_token
            if "mm_token_type_ids" in self._accepted:
                inputs["mm_token_type_ids"] = (tokens == self._image_token).int()
        if self._config.is_encoder_decoder and isinstance(end := getattr(text, "eos_token_id", None), int):
            tokens[0, -1] = end  # BART's classifier reads the state there
        return {**inputs, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def _length(self, *, decoder: bool) -> int:
        owner = (_first(self._config, ("decoder",)) or self._config) if decoder else self._encoder_config
        text = owner.get_text_config()
        limit = _first(text, (_SIDED_LENGTH_FIELDS[decoder], *_LENGTH_FIELDS))
        if not isinstance(limit, int) or limit < 1:
            return _UNBOUNDED_TOKENS
        if getattr(text, "rope_parameters", None):
            return min(limit, _UNBOUNDED_TOKENS)
        for name, module in self._model.named_modules():
            is_table = name.endswith("position_embeddings") and getattr(module, "num_embeddings", None) == limit
            if is_table and module.padding_idx is not None:  # RoBERTa and its kin count from the row after it
                return limit - int(module.padding_idx) - 1
        return limit

    def _tokens(self, text: Any, length: int) -> torch.Tensor:
        """No special token: padding would not advance the position, and a placeholder needs its image."""
        settings = [item for config in (self._config, text) for item in vars(config).items()]
        special = {value for key, value in settings if key.endswith(("token_id", "token_index")) and type(value) is int}
        ordinary = torch.tensor([token for token in range(text.vocab_size) if token not in special])
        return ordinary[torch.randint(len(ordinary), (1, length), generator=self._random)]

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(self._model.dtype)

    def _audio(self) -> Inputs:
        config, name = self._encoder_config, self._model.main_input_name
        if name not in _AUDIO:
            return {}
        if shape := traits_of(config.model_type).audio_shape:
            return {name: self._noise(1, *shape(config))}
        if name == "input_features":
            return {name: self._noise(1, _AUDIO_FRAMES, _first(config, _FEATURE_FIELDS))}
        return {name: self._noise(1, _AUDIO_SAMPLES)}

    def _image(self) -> Inputs:
        if "pixel_values" not in self._accepted:
            return {}
        vision = _first(self._config, ("vision_config",)) or self._encoder_config
        channels = _first(vision, ("num_channels", "in_channels")) or 3
        if "image_grid_thw" in self._accepted:  # Qwen's towers take any number of flattened patches
            side = 2 * vision.spatial_merge_size
            patches = self._noise(side**2, channels * vision.temporal_patch_size * vision.patch_size**2)
            return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, side, side]])}
        size = _pair(getattr(vision, "image_size", None) or _DEFAULT_PIXELS)
        images = traits_of(self._config.model_type).images
        frames = 1 if images == "several" else getattr(vision, "num_frames", None)
        extra = {}
        if images == "tiled":  # the whole image comes first
            whole = self._config.image_grid_pinpoints[0]
            frames, extra = 1 + whole[0] * whole[1] // (size[0] * size[1]), {"image_sizes": torch.tensor([whole])}
        elif traits_of(vision.model_type).images == "sized":
            extra = {"image_sizes": torch.tensor([size])}
        return {"pixel_values": self._noise(1, *([frames] if frames else []), channels, *size), **extra}

    def _placeholders(self, image: Inputs) -> int:
        """How many image tokens the text must hold: as many as the tower and connector make."""
        if "pixel_values" not in image or self._image_token is None or not hasattr(self._model, "get_image_features"):
            return 0
        features = self._model.get_image_features(**image)
        features = getattr(features, "pooler_output", features)
        return sum(part.numel() // part.shape[-1] for part in features)
