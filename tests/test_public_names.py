"""A public name is kept for ever, so one is added here first, on purpose."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

PUBLIC = {
    "ckptforge": ["Client", "ConversionError", "Manifest", "Plan", "Recipe", "__version__", "verify_webhook"],
    "ckptforge.client": ["Batch", "Client", "Job", "Webhook", "download_shared", "verify_webhook"],
    "ckptforge.hooks": ["convert_checkpoint"],
    "ckptforge_workers": ["convert", "load", "plan"],
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = import_module(name)
    assert module.__all__ == PUBLIC[name]
    assert all(getattr(module, public) for public in PUBLIC[name])


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_frameworks_hook_has_only_its_callback(framework):
    source = Path(find_spec(f"ckptforge.hooks.{framework}").origin).read_text()  # importing it takes seconds
    assert "__all__ = ['ConvertCallback']" in map(ast.unparse, ast.parse(source).body)
