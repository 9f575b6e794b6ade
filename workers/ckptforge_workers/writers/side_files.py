"""The files that are written beside the weights."""

import json

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, custom_code
from ckptforge_workers.checkpoint import Checkpoint, SideFile, dump_json
from ckptforge_workers.description.meaning import with_defaults
from ckptforge_workers.findings import Findings
from ckptforge_workers.streaming.files import OutputFile, copy_of

_CODE_BYTES = 16 * 2**20


def side_files(checkpoint: Checkpoint, copy_code: bool, findings: Findings) -> list[OutputFile]:
    files = {name: _as_loaders_read_it(name, content) for name, content in checkpoint.files.items()}
    configs = (checkpoint.json(name) or {} for name in checkpoint.files if name.endswith("config.json"))
    code = sorted({name for config in configs for name in custom_code.named_files(config)})
    if copy_code:
        files |= _code(checkpoint, code, findings)
    elif code:
        findings.warn("code_left_out", f"As `copy_code: false` asks, auto_map's code is left out: {listing(code)}.")
    return [copy_of(name, files[name]) for name in sorted(files)]


def _as_loaders_read_it(name: str, content: SideFile) -> SideFile:
    """transformers reads JSON as plain UTF-8, and fails on what some editors save."""
    if not (isinstance(content, File) and name.endswith(".json")):
        return content
    is_plain = json.detect_encoding(content.read(0, min(4, content.size))) == "utf-8"
    return content if is_plain else dump_json(content.read_json())


def _code(checkpoint: Checkpoint, names: list[str], findings: Findings) -> dict[str, bytes]:
    def read(name: str) -> bytes | None:
        file = checkpoint.origin.beside(name)
        return file.read_all(_CODE_BYTES) if file else None

    found = custom_code.with_imports(names, read)
    if absent := [name for name in names if name not in found]:
        message = f"The weights have no {listing(absent)} beside them, which auto_map needs."
        if with_defaults(checkpoint.config) is checkpoint.config:
            raise ConversionError("incomplete_checkpoint", f"{message} Put it there, or set `copy_code: false`.")
        findings.warn("code_left_out", f"{message} transformers loads this model without it.")
    return found
