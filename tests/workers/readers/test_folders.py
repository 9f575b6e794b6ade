import json

import pytest
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

from ckptforge_workers import convert, load, plan
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.readers.saving import save, weights

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture(params=[True, False], ids=["safetensors", "bin"])
def sharded(request, tmp_path):
    """The index and its shards."""
    folder = tmp_path / "model"
    folder.mkdir()
    save_torch_state_dict(weights(), folder, max_shard_size=55, safe_serialization=request.param)
    return next(folder.glob("*.index.json")), sorted(folder.glob("*-of-*"))


def test_shards_by_their_folder_or_index_or_numbers(sharded):
    index, shards = sharded
    assert len(shards) == 3
    assert_identical(load(index.parent), weights())
    assert_identical(load(index), weights())
    index.unlink()
    assert_identical(load(index.parent), weights())


def test_a_missing_shard_is_named_with_or_without_the_index(sharded):
    index, shards = sharded
    shards[1].unlink()
    with refused("incomplete_checkpoint", shards[1].name):
        load(index.parent)
    index.unlink()
    shards[2].unlink()
    with refused("incomplete_checkpoint", shards[1].name, shards[2].name):
        load(index.parent)


def test_a_lone_shard_is_not_a_model(sharded):
    with refused("incomplete_checkpoint", "one shard of 3", "folder"):
        load(sharded[1][0])


@pytest.mark.parametrize("home", ["../secret.safetensors", "/etc/secret.safetensors", "..\\secret.safetensors"])
def test_an_index_may_not_point_outside_its_folder(sharded, home):
    index, _ = sharded
    save_file(weights(), index.parent.parent / "secret.safetensors")
    index.write_text(json.dumps({"weight_map": {"steps": home}}))
    with refused("corrupt_checkpoint", "outside its folder"):
        load(index.parent)


def test_a_tensor_that_no_shard_holds(sharded):
    index, shards = sharded
    index.write_text(json.dumps({"weight_map": {"lost.weight": shards[0].name}}))
    with refused("incomplete_checkpoint", "lost.weight"):
        load(index.parent)


def test_model_safetensors_may_itself_be_a_shard(tmp_path):
    state = weights()
    save_file({"steps": state.pop("steps")}, save_model(tmp_path, weights()) / "extra.safetensors")
    save_model(tmp_path, state)
    homes = dict.fromkeys(state, "model.safetensors") | {"steps": "extra.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_identical(load(tmp_path), weights())


def test_training_state_and_finder_litter_are_not_weights(tmp_path):
    for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth", "._net.pt"):
        (tmp_path / name).write_bytes(b"other")
    save(tmp_path / "net.pt", weights())
    assert_identical(load(tmp_path), weights())
    save(tmp_path / "older.pt", weights())
    with refused("ambiguous_input", "net.pt", "older.pt"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("consolidated.00.pth", "incomplete_checkpoint"),
        ("shard-00001-model-00001-of-00001.safetensors", "incomplete_checkpoint"),
        ("model_world_size_2_rank_0.pt", "incomplete_checkpoint"),
        ("pytorch_model_fsdp_rank0.bin", "unsupported_feature"),
        ("__0_0.distcp", "incomplete_checkpoint"),
        ("layer_01-model_states.pt", "incomplete_checkpoint"),
    ],
)
def test_one_ranks_part_is_not_a_model(tmp_path, name, code):
    save(tmp_path / "consolidated.01.pth", weights())
    with refused(code, name, "one of several files"):
        load(save(tmp_path / name, weights()))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "model.safetensors.index.json"])
def test_git_lfs_pointers(tmp_path, name):
    (save_model(tmp_path, weights()) / name).write_text(POINTER)
    with refused("incomplete_checkpoint", name, "git lfs pull"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("output", "manifest"), [("", "ckptforge.json"), ("m.safetensors", "m.safetensors.ckptforge.json")]
)
def test_an_unfinished_output_is_not_a_source(tmp_path, output, manifest):
    folder = tmp_path / "out"
    convert({"source": save_model(tmp_path / "in", weights()), "output": folder / output})
    (folder / f"{manifest}.in-progress").write_text("{}")
    assert_identical(load(folder), weights())  # a replacement that has not yet touched the old output
    (folder / manifest).unlink()
    for source in (folder, next(folder.glob("*.safetensors"))):
        with refused("incomplete_checkpoint", "unfinished"):
            load(source)


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """Call with a folder for its location, on disk or in a bucket."""
    if request.param == "disk":
        return str
    bucket = request.getfixturevalue("bucket")
    return lambda folder: bucket.upload(folder, folder.name)


def test_choosing_in_a_run_folder(tmp_path, place):
    for step in (5, 50, 9):
        save_model(tmp_path / f"run/checkpoint-{step}", weights(step))
    run = place(tmp_path / "run")
    with refused("ambiguous_input", "checkpoint-5, checkpoint-9, checkpoint-50", "`checkpoint`"):
        load(run)
    with refused("source_not_found", "checkpoint-7", "checkpoint-5, checkpoint-9, checkpoint-50"):
        load({"uri": run, "checkpoint": 7})
    with refused("source_not_found", "no checkpoint-N"):
        load({"uri": f"{run}/checkpoint-5", "checkpoint": 50})
    assert_identical(load(f"{run}/checkpoint-5"), weights(5))
    assert_identical(load({"uri": run, "checkpoint": "5"}), weights(5))
    assert_identical(load({"uri": run, "checkpoint": "latest"}), weights(50))
    assert plan({"source": {"uri": run, "checkpoint": "latest"}}).recipe["source"]["checkpoint"] == 50


def test_a_finished_run_gives_its_final_model(tmp_path):
    save_model(tmp_path / "checkpoint-5", weights(5))
    assert_identical(load(save_model(tmp_path, weights())), weights())


def test_an_unfinished_latest_save_is_not_swapped_for_an_older_one(tmp_path):
    save_model(tmp_path / "checkpoint-5", weights(5))
    (tmp_path / "checkpoint-10").mkdir()
    with refused("unsupported_format", "checkpoint-10"):
        load({"uri": tmp_path, "checkpoint": "latest"})


@pytest.mark.parametrize("name", ["my run", "modèle café", "a+b=c&d #1 100%", "run[1]*?"])
def test_awkward_names_with_a_trailing_slash(tmp_path, place, name):
    assert_identical(load(place(save_model(tmp_path / name, weights())) + "/"), weights())


def test_a_near_miss_is_offered(tmp_path, place):
    save_model(tmp_path / "run/café-model", weights())
    with refused("source_not_found", "Did you mean 'café-model'?"):
        load(place(tmp_path / "run") + "/cafe\u0301-model")


def test_home_relative_and_file_locations(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "my run", weights())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for location in ("~/my run", ".", "../my run/", "model.safetensors", folder.as_uri()):
        assert_identical(load(location), weights())


def test_a_hub_cache_of_links(tmp_path):
    blobs, snapshot = save_model(tmp_path / "blobs", weights(), {"model_type": "toy"}), tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / f'{number:040x}').name}")
    for number, source in enumerate((snapshot, snapshot / "model.safetensors")):
        convert({"source": source, "output": tmp_path / f"out{number}"})
        assert_identical(read_model(tmp_path / f"out{number}"), weights())
        assert json.loads((tmp_path / f"out{number}/config.json").read_text())["model_type"] == "toy"


@pytest.mark.parametrize(
    ("link", "source"), [("model.safetensors", ""), ("tokenizer.json", ""), ("model.safetensors", "model.safetensors")]
)
def test_a_hub_cache_copied_without_its_blobs(tmp_path, link, source):
    (save_model(tmp_path, weights()) / link).unlink(missing_ok=True)
    (tmp_path / link).symlink_to("../../blobs/gone")
    with refused("incomplete_checkpoint", link, "lead nowhere"):
        load(tmp_path / source)


def test_folder_markers_and_a_listing_of_several_pages(tmp_path, bucket):
    for name in ("run/", "run/logs/", "run/logs_$folder$", *(f"run/event-{n:04}" for n in range(1005))):
        bucket.put(name, b"")
    assert_identical(load(bucket.upload(save_model(tmp_path, weights()), "run")), weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_json_as_windows_saves_it(sharded, tmp_path, place, encoding):
    index, _ = sharded
    config = json.dumps({"name": "café"}, indent=2, ensure_ascii=False)
    for file, text in ((index, index.read_text()), (index.with_name("config.json"), config)):
        file.write_text(text, encoding, newline="\r\n")
    convert({"source": place(index.parent), "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), weights())
    assert json.loads((tmp_path / "out/config.json").read_text("utf-8"))["name"] == "café"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b'{"a": 1,\n}', "comma"),
        (b'{\n// why\n"a": 1}', "comments"),
        (b'```json\n{"a": 1}\n```', "fence"),
        ("{\u201ca\u201d: 1}".encode(), "curly quotes"),
        ('{"a": "café"}'.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_broken_config_gets_its_cause(tmp_path, data, words):
    (save_model(tmp_path, weights()) / "config.json").write_bytes(data)
    with refused("corrupt_checkpoint", "config.json", words):
        plan({"source": tmp_path})


def test_a_folders_only_checkpoint_is_found_by_its_content(tmp_path):
    save(tmp_path / "model_best.pth.tar", weights())
    save(tmp_path / "optimizer.pt", weights(1))
    (tmp_path / "NOTES").write_text("a good run")
    assert_identical(load(tmp_path), weights())
    save(tmp_path / "LAST.PT", weights(1))
    with refused("ambiguous_input", "LAST.PT", "model_best.pth.tar"):
        load(tmp_path)


@pytest.mark.parametrize(("name", "mention"), [("m.pt", "neither"), ("latest", "folder"), (".metadata", "folder")])
def test_a_short_text_is_not_taken_for_a_truncated_checkpoint(name, mention, tmp_path):
    (tmp_path / name).write_text("global_step3\n")
    with refused("unsupported_format", mention):
        load(tmp_path / name)
