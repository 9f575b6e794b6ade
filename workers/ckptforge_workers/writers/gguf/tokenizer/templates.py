"""Chat templates, from the places where transformers looks and in its order."""

import re
from pathlib import PurePosixPath
from typing import Any

from gguf import Keys

from ckptforge.storage.file_names import CHAT_TEMPLATE, TOKENIZER_CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.writers.gguf.container import Metadata


def templates_of(checkpoint: Checkpoint) -> Metadata:
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _by_name(checkpoint).items()}
    if not all(isinstance(text, str) for text in templates.values()):
        raise TypeError("a chat template is not a text")
    metadata: Metadata = {Keys.Tokenizer.CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    if templates:
        metadata[Keys.Tokenizer.CHAT_TEMPLATES] = sorted(templates)
    return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): templates[name] for name in sorted(templates)}


def _by_name(checkpoint: Checkpoint) -> dict[str, str]:
    files = {
        "default" if name == CHAT_TEMPLATE else PurePosixPath(name).stem: name
        for name in checkpoint.files
        if name.endswith(".jinja")
    }
    if files:
        return {name: checkpoint.read(file).decode("utf-8-sig").replace("\r\n", "\n") for name, file in files.items()}
    documents = (checkpoint.json(name) or {} for name in (TOKENIZER_CONFIG, "chat_template.json"))
    found: Any = next(filter(None, (document.get("chat_template") for document in documents)), {})
    if isinstance(found, list):
        return {item["name"]: item["template"] for item in found}
    return found if isinstance(found, dict) else {"default": found}
