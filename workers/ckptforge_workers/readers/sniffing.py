"""Tells a file's format from its first bytes."""

from typing import Literal

from ckptforge.errors import ConversionError
from ckptforge.storage import File

FileKind = Literal["torch", "safetensors"]
_LFS_POINTER = b"version https://git-lfs"


def sniff(file: File) -> FileKind:
    head = file.read(0, min(file.size, 32))
    if head.startswith(b"PK\x03\x04") and head[8:9] != b"{":
        return "torch"
    if head[8:9] == b"{":
        return "safetensors"
    if head.startswith(_LFS_POINTER):
        message = f"{file.uri} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        raise ConversionError("incomplete_checkpoint", message)
    if not head:
        raise ConversionError("corrupt_checkpoint", f"{file.uri} is empty. Copy it again.")
    raise ConversionError("unsupported_format", f"{file.uri} is neither a torch.save nor a safetensors file.")
