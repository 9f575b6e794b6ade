"""What an output may and may not take the place of."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from ckptforge_workers import convert, plan
from tests.service.publication.kit import attempt, model, value_in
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


@pytest.mark.parametrize("name", ["model.safetensors", "merges.txt"])
def test_replace_spares_what_a_user_saved_over_an_earlier_output(place, tmp_path, name):
    attempt(model(tmp_path / "1", 1), place.uri)
    place.put(name, place.contents()[name][:-1] + b"!")  # of the same size, as fine-tuned weights are
    before = place.contents()
    for run in (convert, plan):
        with refused("output_exists", name, "has changed"):
            run(recipe(place.uri, model(tmp_path / "2", 2), if_exists="replace", max_shard_size=64))
    assert place.contents() == before


def test_replace_spares_what_a_user_saves_while_it_runs(place, tmp_path):
    attempt(model(tmp_path / "1", 1), place.uri)

    def save(progress):
        if progress.phase == "publishing":
            place.put("model.safetensors", b"mine")

    with refused("output_exists", "has changed"):
        convert(recipe(place.uri, model(tmp_path / "2", 2), if_exists="replace"), on_progress=save)
    assert place.contents()["model.safetensors"] == b"mine"


def test_replace_takes_a_copied_output_and_one_that_lacks_a_file(place, tmp_path):
    attempt(model(tmp_path / "1", 1), tmp_path / "original")
    for name in ("model.safetensors", "ckptforge.json"):
        place.put(name, (tmp_path / "original" / name).read_bytes())
    attempt(model(tmp_path / "2", 2), place.uri)
    assert value_in(place.contents()) == 2


def test_replace_does_not_read_old_weights_that_bear_their_stamp(strict, tmp_path):
    attempt(model(tmp_path / "1", 1))
    read = []
    strict.before = lambda request: request.operation == "GetObject" and read.append(request.key)
    attempt(model(tmp_path / "2", 2))
    assert "out/ckptforge.json" in read
    assert "out/model.safetensors" not in read


@pytest.mark.parametrize(
    ("there", "new", "is_refused"),
    [
        ("pytorch_model.bin", "model.safetensors", True),
        ("pytorch_model.bin.index.json", "model.safetensors", True),
        ("model.safetensors.index.json", "model.safetensors", True),
        ("pytorch_model.bin.index.json", "pytorch_model.bin", True),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.safetensors", True),
        ("adapter_model.bin", "adapter_model.safetensors", True),
        ("model.safetensors", "pytorch_model.bin", False),
        ("pytorch_model.bin", "copy.safetensors", False),
    ],
)
def test_a_single_file_may_not_hide_its_folders_weights(place, tmp_path, there, new, is_refused):
    place.put(there, b"mine")
    with refused("output_exists", there, "instead") if is_refused else nullcontext():
        attempt(model(tmp_path / "1", 1), f"{place.uri}/{new}")
    assert (new in place.contents()) != is_refused


def test_new_shards_never_take_an_earlier_outputs_names(place, tmp_path):
    source, names = model(tmp_path / "1", 1), []
    for _ in range(3):
        names += [file.name for file in attempt(source, place.uri, max_shard_size=64).files if "-of-" in file.name]
    assert names[:2] == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert len(set(names)) == 6


def test_an_output_larger_than_the_free_disk_is_refused_before_writing(tmp_path):
    """The source is a sparse file, which takes no room itself."""
    size = shutil.disk_usage(tmp_path).free + 2**33
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    for run in (plan, convert):  # the dry run first, so that a missing refusal fills no disk
        with refused("storage_error", "needs", "free") as caught:
            run(recipe(tmp_path / "a/out", tmp_path / "large.safetensors"))
        assert not caught.value.retryable
    assert not (tmp_path / "a").exists()
