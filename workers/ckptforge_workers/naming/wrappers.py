"""The segments that training libraries put into a tensor's name."""

import re

PEFT_PREFIX = "base_model.model."

# torch.compile, FSDP, activation checkpointing and Lightning wrap at any depth.
_ANYWHERE = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module|_original_module)\."
)
# Deeper down, `module` is as likely to be the model's own attribute as DDP's or DeepSpeed's.
_OUTERMOST = re.compile(r"^(module\.)+")
# The segment before PEFT's prefix is the attribute under which a training module holds the model.
_PEFT_OUTSIDE = re.compile(r"^(\w+\.)?(base_model\.model\.)+")
_PEFT_INSIDE = re.compile(r"(?<![^.])(token_adapter\.base_layer|base_layer|original_module)\.")


def without_training_wrappers(name: str) -> str:
    """The name as it is without DDP, DeepSpeed, FSDP, torch.compile and Lightning. PEFT's segments stay."""
    return _OUTERMOST.sub("", _ANYWHERE.sub("", name))


def without_prefixes(name: str) -> str:
    """The name from the adapted model's root. The segments that PEFT puts inside a layer stay."""
    return _PEFT_OUTSIDE.sub("", without_training_wrappers(name))


def unwrap(name: str) -> str:
    """The name in the bare model: `module.base_model.model.fc.base_layer.weight` is `fc.weight`."""
    return _PEFT_INSIDE.sub("", without_prefixes(name))
