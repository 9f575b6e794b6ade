"""Folders, S3 and the Hugging Face Hub behind one interface."""

from ckptforge.storage.storage import File, Folder, Storage

__all__ = ["File", "Folder", "Storage"]
