"""Loading an output strictly, with transformers' own classes only."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.schemas.documents import parse_json_object
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.engine.runtime import is_out_of_memory


@contextmanager
def attempting(what: str) -> Iterator[None]:
    """Whatever transformers raises is the verdict on the output, not a fault of ours."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            message = f"The forward check ran out of memory as it tried to {what}."
            raise ConversionError("out_of_memory", f"{message} Use a larger machine, or `readback`.") from error
        said = " ".join(str(error).split())[:400]
        message = f"The forward check could not {what}: {type(error).__name__}: {said}"
        raise ConversionError("verification_failed", message) from error


def load_strictly(folder: Path) -> Any:
    transformers = import_module("transformers")
    name = parse_json_object((folder / CONFIG).read_bytes(), CONFIG)["architectures"][0]
    local = {"local_files_only": True, "trust_remote_code": False}
    with attempting(f"load the output as {name}"):
        config = transformers.AutoConfig.from_pretrained(folder, **local)
        _use_built_in_kernels(config)
        model, report = getattr(transformers, name).from_pretrained(
            folder, config=config, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True, **local
        )
    shapes = [f"{key} is {list(stored)}, not {list(wanted)}" for key, stored, wanted in report["mismatched_keys"]]
    faults = {"Missing": report["missing_keys"], "Unexpected": report["unexpected_keys"], "Wrong shape": shapes}
    if found := " ".join(f"{kind}: {listing(sorted(names))}." for kind, names in faults.items() if names):
        remedy = "Use `rename` or `drop`, or correct the config with set_config."
        message = f"The forward check found that the weights do not fit {type(model).__name__}. {found} {remedy}"
        raise ConversionError("verification_failed", message)
    return model.eval()


def _use_built_in_kernels(config: Any) -> None:
    """A config may name a repository of kernels here, which is remote code by another name."""
    config._attn_implementation = config._experts_implementation = None
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            _use_built_in_kernels(inner)
