"""The `forward` check: transformers loads the output and runs it, in a process of its own.

That process is offline whatever the config asks for, has every core, and takes the model's memory with it.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge.storage import File
from ckptforge.storage.file_names import CONFIG, format_of_single_file
from ckptforge.storage.reading import chunks
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.client import OFFLINE, Undescribed
from ckptforge_workers.description.model import family_of
from ckptforge_workers.quantization import quantized_by


def require_runnable(output: Output, checkpoint: Checkpoint) -> None:
    if output.format == "gguf":
        reason = "it runs transformers, and a GGUF file is for llama.cpp. Use `readback`"
    elif output.uri and format_of_single_file(output.uri):
        reason = "transformers loads folders, and the output is one file. Write to a folder"
    elif output.format == "peft":
        reason = "an adapter is not a whole model. Merge it"
    elif CONFIG not in checkpoint.files:
        reason = f"the output would have no {CONFIG}. Put one beside the source, give a `base` that has one"
    elif quantized_by(checkpoint):
        reason = "quantized models need kernels that it does not load. Use `readback`"
    else:
        try:
            if family_of(checkpoint.config).named:
                return
            reason = f"transformers has no architecture {checkpoint.config.get('architectures')!r:.100}"
        except Undescribed as error:
            reason = error.reason
        reason += ", and no remote code is run. Correct the config with set_config"
    raise ConversionError("unsupported_feature", f"The forward check cannot run: {reason}, or drop the check.")


def run_forward(files: Mapping[str, File], warn: Callable[[str], None]) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="ckptforge-forward-") as scratch:
            verdict = _try_in_child(_as_local_folder(files, Path(scratch)), Path(scratch, "verdict"))
    except OSError as error:
        message = f"The forward check could not use {tempfile.gettempdir()}: {error.strerror or error}."
        raise ConversionError("storage_error", f"{message} Set TMPDIR to a disk with room.", retryable=False) from error
    if "code" in verdict:
        raise ConversionError(verdict["code"], verdict["message"])
    if verdict["caveat"]:
        warn(verdict["caveat"])


def _as_local_folder(files: Mapping[str, File], scratch: Path) -> Path:
    """Linked or copied, since on a disk too the files can be staged in several folders."""
    folder = scratch / "model"
    folder.mkdir()
    for name, file in files.items():
        if "/" in name:  # transformers reads no subfolder
            continue
        if file.store.remote:
            with (folder / name).open("wb") as copy:
                copy.writelines(chunks(file))
        else:
            (folder / name).symlink_to(file.uri)
    return folder


def _try_in_child(folder: Path, verdict: Path) -> dict[str, str]:
    command = [sys.executable, "-P", "-m", f"{__package__}.trial", str(folder), str(verdict)]
    environment = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    log, pipe = verdict.with_name("log"), subprocess.PIPE
    # The child ends when its stdin closes, so it cannot outlive this process, even if that is killed.
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdin=pipe, stdout=output, stderr=output, env=environment) as child,
    ):
        status = child.wait()
    if status == 0 and verdict.exists():
        return dict(json.loads(verdict.read_text()))
    if status == -signal.SIGKILL:
        message = "The forward check was killed, most likely for memory: it loads the whole model."
        raise ConversionError("out_of_memory", f"{message} Use a larger machine, or `readback`.")
    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    raise ConversionError("verification_failed", f"The forward check crashed with status {status}: {last_words}")
