"""Where and how the result is written."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ckptforge.recipe.fields import Dtype, Location, Number, Size
from ckptforge.schemas.fields import Model, Name
from ckptforge.storage import locations
from ckptforge.storage.file_names import format_of_single_file

IfExists = Literal["error", "replace", "own_run"]
GgufQuantization = Literal["q8_0", "q4_0", "q4_k_m"]


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _require_branch(uri: str) -> None:
    top = locations.normalize(uri)
    if locations.parent(top):
        raise ValueError(
            "an output on the Hub is hf://owner/name or hf://owner/name@branch; write / in a branch as %2F"
        )
    if re.search(r"@(refs%2F.*|[0-9a-f]{40}|)$", top, re.IGNORECASE):
        raise ValueError("an output on the Hub goes to a branch, not to a commit or a pull request")


class Output(Model):
    """The result: a folder that loaders understand, or one file."""

    uri: Location | None = None
    """A folder, hf://owner/name or a .safetensors, .pt, .pth, .bin or .gguf file. {step} and {job_id} are filled in."""
    format: Literal["safetensors", "torch", "peft", "gguf"] = "safetensors"
    """safetensors files, one torch state dict, only the adapter as PEFT saves it, or one file for llama.cpp."""
    quantization: Annotated[GgufQuantization | None, BeforeValidator(_lower_case)] = None
    """For `gguf`: the type of the weights. Default: none, and `dtype` decides."""
    dtype: Dtype | None = None
    """For floats only; a cast step wins. Default: as stored."""
    max_shard_size: Size | None = 5_000_000_000
    """The size at which safetensors output is split; null for one file."""
    if_exists: IfExists = "error"
    """`replace` replaces only an earlier ckptforge output; `own_run`, a training hook's default, only its run's."""
    private: bool = True
    """For hf://: a new repository is private, and a public one is refused. false allows both."""
    copy_code: bool = True
    """Copy the Python files that the config's auto_map needs. They are never run."""
    adapter_name: Name | None = None
    """For `peft`: which adapter to write when the source holds several."""
    alpha: Number | None = None
    """For `peft`: lora_alpha, when no adapter_config.json is beside the source."""

    @model_validator(mode="before")
    @classmethod
    def _format_follows_file_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and "format" not in value and value.get("uri"):
            return {**value, "format": format_of_single_file(str(value["uri"])) or "safetensors"}
        return value

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.uri and self.uri.lower().startswith("hf://"):
            _require_branch(self.uri)
        if self.uri and format_of_single_file(self.uri) not in (None, self.format):
            raise ValueError(f"the file name {self.uri} contradicts format {self.format}")
        if self.format != "gguf" and self.quantization:
            raise ValueError(f"quantization {self.quantization} is for format gguf, or a uri that ends in .gguf")
        if self.format != "peft" and (self.adapter_name or self.alpha is not None):
            raise ValueError("adapter_name and alpha are for format peft; to merge, give them to merge_lora")
        return self
