"""What the names of PEFT's own tensors say, in a saved adapter and in a wrapped model's state dict."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.naming.wrappers import without_prefixes

Role = Literal["a", "b", "embedding_a", "embedding_b", "bias", "magnitude", "tokens", "saved", "training_only"]

# A state dict has the adapter's name in each key; a saved adapter has not.
_NAME = r"(?:\.(?P<adapter>(?!weight$)[^.]+))?"
_KEYS: dict[Role, tuple[str, str]] = {  # the pattern, and how a saved adapter ends the key
    "a": (rf"lora_A{_NAME}\.weight", "lora_A.weight"),
    "b": (rf"lora_B{_NAME}\.weight", "lora_B.weight"),
    "bias": (rf"lora_B{_NAME}\.bias", "lora_B.bias"),
    "embedding_a": (rf"lora_embedding_A{_NAME}", "lora_embedding_A"),
    "embedding_b": (rf"lora_embedding_B{_NAME}", "lora_embedding_B"),
    "magnitude": (rf"lora_magnitude_vector{_NAME}(?:\.weight)?", "lora_magnitude_vector"),
    "tokens": (rf"token_adapter\.trainable_tokens_delta{_NAME}", "token_adapter.trainable_tokens_delta"),
    "saved": (r"modules_to_save\.(?:(?P<adapter>[^.]+)\.)?(?P<rest>.+)", ""),
    "training_only": (r"(?P<rest>(?:lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)\b.*)", ""),
}
_PATTERNS = {role: re.compile(rf"(?P<module>.+?)\.{pattern}") for role, (pattern, _) in _KEYS.items()}
_ANY_ROLE = re.compile("lora_|trainable_tokens|modules_to_save")
_ANY_LORA = re.compile(r"(?<![^.])lora_(A|B|E|embedding_[AB]|magnitude_vector)(?![^.])")


class PeftKey(NamedTuple):
    module: str  # in memory, from the model's root. It ends in `base_layer` where PEFT wrapped a wrapper.
    role: Role
    adapter: str | None
    rest: str  # of a saved module: the tensor's name within it

    @property
    def ending(self) -> str:
        return self.rest or _KEYS[self.role][1]

    @property
    def as_saved(self) -> str:
        return f"{self.module}.{self.ending}"


def parse_peft_key(name: str) -> PeftKey | None:
    """None for a tensor of the model itself."""
    if not _ANY_ROLE.search(name):  # the patterns are slow on the many names that they do not fit
        return None
    bare = without_prefixes(name)
    for role, pattern in _PATTERNS.items():
        if found := pattern.fullmatch(bare):
            groups = found.groupdict()
            return PeftKey(groups["module"], role, groups.get("adapter"), groups.get("rest") or "")
    return None


def is_adapter_tensor(name: str) -> bool:
    """Whether PEFT or loralib added the tensor to the model, so that no base has it."""
    return bool(_ANY_LORA.search(name) or parse_peft_key(name))


def choose_adapter(
    keys: Mapping[str, PeftKey], tensors: Mapping[str, object], wanted: str | None, how_to_choose: str
) -> str | None:
    """The name of the adapter to use; None when the keys carry no names."""
    last = {key: tensors[name] for name, key in keys.items()}  # a module may hold one model under two names
    if twice := sorted(key.as_saved for name, key in keys.items() if last[key] != tensors[name]):
        message = f"Several tensors are {twice[0]}, as in a state dict of two wrapped models, such as with an EMA."
        raise ConversionError("ambiguous_input", f"{message} First `keep` the tensors of one.")
    names = sorted({key.adapter for key in keys.values() if key.adapter and key.role != "saved"})
    if wanted and names and wanted not in names:
        raise ConversionError("tensor_not_found", f"No adapter is named {wanted!r}. There is: {listing(names)}.")
    if not wanted and len(names) > 1:
        raise ConversionError("ambiguous_input", f"There are several adapters: {listing(names)}. {how_to_choose}")
    return (wanted or names[0]) if names else None
