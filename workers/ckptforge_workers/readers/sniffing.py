"""Tells a file's format from its first bytes."""

from typing import Literal

from ckptforge.errors import ConversionError, tolerating
from ckptforge.storage import File
from ckptforge_workers.readers.torch_save.legacy import MAGIC

FileKind = Literal["torch", "legacy", "safetensors"]
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_SIZES = range(126, 200)
_LEGACY_MARKS = MAGIC.to_bytes(10, "little"), b"L%dL" % MAGIC  # the second in pickle protocol 1
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file. Convert the checkpoint that it was made from",
    b"\x89HDF": "an HDF5 file. Save the model with torch or safetensors",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"<": "a web page or an XML error, as a failed download leaves. Download the file itself",
    b"\x80": "a plain pickle, with no tensors of torch's. Save with torch.save",
}


def sniff(file: File) -> FileKind:
    head = file.read(0, min(file.size, 40))
    if head[8:9] == b"{" and head[7] == 0:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "torch"
    if any(mark in head for mark in _LEGACY_MARKS):
        return "legacy"
    if head.startswith(_LFS_POINTER):
        raise _lfs_pointer(file)
    is_text = bool(head.strip()) and head.isascii() and head.decode().strip().isprintable()
    if (len(head) < 16 and not is_text) or not any(head):
        state = "is empty" if not head else "is cut short" if any(head) else "starts with zeros"
        raise ConversionError("corrupt_checkpoint", f"{file.uri} {state}, as after an unfinished copy. Copy it again.")
    known = (what for start, what in _OTHER_FORMATS.items() if head.startswith(start))
    what = next(known, "neither a torch.save nor a safetensors file. Give the weights, or their folder")
    raise ConversionError("unsupported_format", f"{file.uri} is {what}.")


def is_checkpoint(file: File) -> bool:
    with tolerating("unsupported_format", "corrupt_checkpoint", "incomplete_checkpoint"):
        return bool(sniff(file))
    return False


def refuse_lfs_pointer(file: File) -> None:
    """For files that are not sniffed. Only one of a pointer's size is read."""
    if file.size in _LFS_POINTER_SIZES and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise _lfs_pointer(file)


def _lfs_pointer(file: File) -> ConversionError:
    message = f"{file.uri} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    return ConversionError("incomplete_checkpoint", message)
