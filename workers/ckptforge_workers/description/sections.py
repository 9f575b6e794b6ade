"""The part of config.json that describes a tensor. A composite model has one for each tower."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.families import Traits, traits_of
from ckptforge_workers.description.fields import Path, value_at

_TOWER_BY_NAME = {
    "vision_config": re.compile(r"(^|[._])(vision|visual|image)[._]"),
    "audio_config": re.compile(r"(^|[._])audio[._]"),
    "text_config": re.compile(r"(^|[._])(text|language)[._]"),
}
_IMAGE_FIELDS = ("patch_size", "pretrained_cfg")


@dataclass(frozen=True)
class Section:
    path: Path
    fields: Mapping[str, Any]
    model_type: str | None

    @property
    def traits(self) -> Traits:
        return traits_of(self.model_type)

    @property
    def describes_images(self) -> bool:
        return self.path[-1:] == ("vision_config",) or any(field in self.fields for field in _IMAGE_FIELDS)

    def updated(self, checkpoint: Checkpoint, values: Mapping[str, Any]) -> Checkpoint:
        if CONFIG not in checkpoint.files:
            return checkpoint
        by_path = {(*self.path, key): value for key, value in values.items()}
        return checkpoint.with_json(CONFIG, sizes.changed_config(checkpoint.config, by_path))


def section_at(config: Mapping[str, Any], path: Path) -> Section:
    fields = value_at(config, path)
    model_type = fields.get("model_type") or config.get("model_type")
    return Section(path, fields, model_type if isinstance(model_type, str) else None)


def section_of(config: Mapping[str, Any], name: str, default_tower: str) -> Section:
    """By its name, for a tensor that no description has. `default_tower` is for one whose name does not say."""
    half = [segment for segment in name.split(".") if segment in ("encoder", "decoder")][:1]
    towers = [key for key, pattern in _TOWER_BY_NAME.items() if pattern.search(name)]
    key = next((key for key in (*half, *(towers or [default_tower])) if isinstance(config.get(key), dict)), None)
    return section_at(config, (key,) if key else ())


def as_count(value: Any) -> int | None:
    """A size from a side file; None for anything else that may stand there."""
    return value if type(value) is int and 0 < value < 2**62 else None


def as_pair(value: Any) -> tuple[int, int] | None:
    """Height and width, from one number or two."""
    height, width = map(as_count, value if isinstance(value, list) and len(value) == 2 else (value, value))
    return (height, width) if height and width else None
