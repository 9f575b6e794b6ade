"""What the forward check's process runs: `python -m ... FOLDER VERDICT_FILE`."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from ckptforge.errors import ConversionError
from ckptforge_workers.engine.forward.inputs import Inputs, Sampler
from ckptforge_workers.engine.forward.loading import attempting, load_strictly

_NEW_TOKENS = 3
_GENERATIONS: dict[str, dict[str, Any]] = {
    "with the cache": {"use_cache": True, "num_beams": 1},
    "without the cache": {"use_cache": False, "num_beams": 1},
    "with two beams": {"use_cache": True, "num_beams": 2},
}
# The output's own generation config may sample, and may ask for what only suits a long answer.
_PLAIN = {"do_sample": False, "num_return_sequences": 1, "min_length": 0, "cache_implementation": None}


def try_model(folder: Path) -> str:
    """Raises ConversionError unless the model loads and runs. Returns what was left untried, if anything."""
    model = load_strictly(folder)
    name, sampler = type(model).__name__, Sampler(model)
    model.register_forward_hook(_require_finite)
    with torch.no_grad():
        with attempting(f"make an input for {name}"):
            inputs = sampler.full()
        with attempting(f"run {name} on {_described(inputs)}"):
            model(**inputs)
        for manner, options in _GENERATIONS.items() if model.can_generate() else ():
            with attempting(f"generate {manner}"):
                model.generate(**sampler.prompt(), **_PLAIN, **options, max_new_tokens=_NEW_TOKENS)
    return f"The forward check loaded the audio tower of {name}, but did not run it." if sampler.untried_audio else ""


def _described(inputs: Inputs) -> str:
    return " and ".join(f"{name} {list(value.shape)}" for name, value in inputs.items() if "mask" not in name)


def _require_finite(model: Any, arguments: Any, outputs: Any) -> None:
    for name, value in outputs.items() if isinstance(outputs, dict) else enumerate(outputs):
        if isinstance(value, torch.Tensor) and not value.isfinite().all():
            raise FloatingPointError(f"its output `{name}` holds NaN or infinity")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _main(folder: str, verdict_file: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        verdict = {"caveat": try_model(Path(folder))}
    except ConversionError as error:
        verdict = {"code": error.code, "message": error.message}
    Path(verdict_file).write_text(json.dumps(verdict))


if __name__ == "__main__":
    _main(*sys.argv[1:])
