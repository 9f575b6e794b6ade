"""What an output may and may not take the place of."""

import json
import shutil

import pytest
import torch

from ckptforge_workers import convert, plan
from tests.support.checks import EXAMPLE, contents, refused, save_model


def recipe(uri, source=EXAMPLE, **output):
    return {"source": source, "output": {"uri": uri, **output}}


def test_an_output_is_not_replaced_unless_asked(place):
    convert(recipe(place.uri))
    before = place.contents()
    for run in (convert, plan):
        with refused("output_exists", "if_exists: replace"):
            run(recipe(place.uri, dtype="bf16"))
    assert place.contents() == before


def test_replace_removes_the_old_files_and_no_others(place):
    convert(recipe(place.uri, max_shard_size="10kB"))
    place.put("README.md", b"mine")
    manifest = convert(recipe(place.uri, dtype="bf16", if_exists="replace"))
    assert set(place.contents()) == {"README.md", "ckptforge.json", *(file.name for file in manifest.files)}
    assert not place.open_uploads()


@pytest.mark.parametrize("name", ["model.safetensors", "notes/a.txt"])
def test_a_folder_that_ckptforge_did_not_write_is_never_touched(place, name):
    place.put(name, b"weeks of work")
    with refused("output_exists", "did not write"):
        convert(recipe(place.uri, if_exists="replace"))
    assert place.contents() == {name: b"weeks of work"}


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_replace_keeps_clear_of_weights_that_were_added_later(place, name):
    convert(recipe(place.uri, max_shard_size="10kB"))
    place.put(name, b"mine")
    with refused("output_exists", name):
        convert(recipe(place.uri, if_exists="replace"))


def test_a_single_file_shares_its_folder(place):
    place.put("other.pt", b"mine")
    convert(recipe(f"{place.uri}/model.pt"))
    assert set(place.contents()) == {"other.pt", "model.pt", "model.pt.ckptforge.json"}
    convert(recipe(f"{place.uri}/model.pt", if_exists="replace"))
    with refused("output_exists"):
        convert(recipe(f"{place.uri}/other.pt", if_exists="replace"))


def test_a_failed_replacement_leaves_the_old_output_whole(place, tmp_path):
    convert(recipe(place.uri))
    before = place.contents()
    too_large = save_model(tmp_path / "source", {"a": torch.tensor([1e9])})
    with refused("non_finite"):
        convert(recipe(place.uri, too_large, dtype="fp16", if_exists="replace"))
    assert place.contents() == before
    assert not place.open_uploads()


def test_a_failure_removes_the_folders_that_it_made(tmp_path):
    too_large = save_model(tmp_path / "source", {"a": torch.tensor([1e9])})
    with refused("non_finite"):
        convert(recipe(tmp_path / "a/b", too_large, dtype="fp16"))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_source_is_never_overwritten(tmp_path):
    convert(recipe(tmp_path / "model"))
    (tmp_path / "link").symlink_to(tmp_path / "model")
    before = contents(tmp_path / "model")
    for uri in ("model", "link", "model/model.safetensors"):
        with refused("invalid_recipe", "overwrite"):
            convert(recipe(tmp_path / uri, tmp_path / "model", if_exists="replace", max_shard_size="10kB"))
    assert contents(tmp_path / "model") == before


def test_an_output_may_be_a_new_folder_inside_its_source(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    assert convert(recipe(source / "a", source)).files == convert(recipe(source / "b", source)).files


def test_an_edited_manifest_cannot_make_replace_delete_elsewhere(tmp_path):
    convert(recipe(tmp_path / "out"))
    (tmp_path / "precious").write_text("mine")
    manifest = json.loads((tmp_path / "out/ckptforge.json").read_text())
    manifest["files"][0]["name"] = "../precious"
    (tmp_path / "out/ckptforge.json").write_text(json.dumps(manifest))
    with refused("corrupt_checkpoint", "outside"):
        convert(recipe(tmp_path / "out", if_exists="replace"))
    assert (tmp_path / "precious").exists()
