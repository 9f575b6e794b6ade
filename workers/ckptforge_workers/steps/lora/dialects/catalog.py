"""A dialect is a module with `recognises(names)` and `read(contents)`, listed here."""

from collections.abc import Collection
from typing import Protocol

from ckptforge_workers.steps.lora.adapter import Adapter, Contents
from ckptforge_workers.steps.lora.dialects import candle, kohya, loralib, peft


class Dialect(Protocol):
    def recognises(self, names: Collection[str]) -> bool: ...

    def read(self, contents: Contents) -> Adapter: ...


# Only these keep their factors beside the model's tensors.
INSIDE_A_MODEL: dict[str, Dialect] = {"peft": peft, "loralib": loralib}
DIALECTS: dict[str, Dialect] = {**INSIDE_A_MODEL, "kohya": kohya, "candle-lora": candle}
