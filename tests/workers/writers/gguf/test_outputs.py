"""A GGUF file is an output like any other."""

import pytest

from ckptforge import Recipe
from ckptforge.publication.audit import audit
from ckptforge_workers import convert, plan
from tests.support.checks import refused
from tests.workers.writers.gguf.kit import to_gguf


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_name_gives_the_format():
    output = Recipe.parse({"source": "in", "output": {"uri": "a.gguf", "quantization": "Q4_K_M"}}).output
    assert (output.format, output.quantization) == ("gguf", "q4_k_m")


@pytest.mark.parametrize("output", [{"uri": "a.gguf", "format": "torch"}, {"uri": "a", "quantization": "q8_0"}])
def test_contradictions_are_refused(output):
    with refused("invalid_recipe", "gguf"):
        Recipe.parse({"source": "in", "output": output})


def test_a_file_is_planned_checked_and_replaced(llama):
    path, _ = to_gguf(llama)
    recipe = {"source": str(llama), "output": {"uri": str(path), "quantization": "q8_0"}, "verify": ["readback"]}
    with refused("output_exists"):
        convert(recipe)
    recipe["output"]["if_exists"] = "replace"
    assert plan(recipe).files[0].size == convert(recipe).files[0].size == path.stat().st_size
    assert names(path.parent) == ["in", "out.gguf", "out.gguf.ckptforge.json"]
    assert audit(str(path)).intact
    with refused("unsupported_feature", "llama.cpp"):
        convert(recipe | {"verify": ["forward"]})


def test_a_folder_changes_its_format_whole(llama, tmp_path):
    folder = tmp_path / "out"
    to_gguf(llama, uri=str(folder))
    before = names(folder)
    to_gguf(llama, uri=str(folder), format="gguf")
    assert names(folder) == ["ckptforge.json", "model.gguf"]
    assert audit(str(folder)).intact
    to_gguf(llama, uri=str(folder))
    assert names(folder) == before
