"""What an adapter_config.json says about an adapter's tensors."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge.storage.file_names import ADAPTER_CONFIG
from ckptforge_workers.checkpoint import Origin
from ckptforge_workers.naming.module_patterns import ModulePatterns


class AdapterConfig(BaseModel):
    """The defaults describe an adapter that came without a config."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str | None = None
    peft_version: str | None = None
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    auto_mapping: dict[str, Any] = {}
    lora_alpha: float | None = None
    r: int | None = None
    alpha_pattern: dict[str, float] = {}
    rank_pattern: dict[str, int] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    bias: str | None = None
    lora_bias: bool = False
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    enable_lora: list[bool] = []  # loralib's MergedLinear

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, document: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in document.items() if value is not None}

    @classmethod
    def parse(cls, document: Mapping[str, Any], where: str) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            fault = error.errors()[0]
            message = f"{where} is not a valid adapter config. {fault['loc'][0]}: {fault['msg']}."
            raise ConversionError("corrupt_checkpoint", message) from error

    @property
    def extras(self) -> dict[str, Any]:
        return self.model_extra or {}

    @cached_property
    def _alphas(self) -> ModulePatterns[float]:
        return ModulePatterns(self.alpha_pattern)

    @cached_property
    def _ranks(self) -> ModulePatterns[int]:
        return ModulePatterns(self.rank_pattern)

    def alpha_of(self, name: str) -> float | None:
        return self._alphas.get(name, self.lora_alpha)

    def rank_of(self, name: str) -> int | None:
        return self._ranks.get(name, self.r)

    def saves_whole(self, tensor: str) -> bool:
        """Whether `modules_to_save` covers the tensor. PEFT compares the ends of module names, even mid-segment."""
        return any(f"{module}." in tensor for module in self.modules_to_save)


def find_adapter_config(origin: Origin, adapter_name: str | None) -> File | None:
    """PEFT saves the adapter named `default` at the top, and each other in a folder of its name."""
    inner = [
        outer.folder(adapter_name) for outer in origin.folders if adapter_name and adapter_name in outer.folder_names
    ]
    own = (folder.file(ADAPTER_CONFIG) for folder in inner if folder)
    return next(filter(None, own), None) or origin.beside(ADAPTER_CONFIG) or origin.adapter_config


def is_listed(name: str, suffixes: Iterable[str]) -> bool:
    """As PEFT reads `target_modules` and `target_parameters`."""
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)
