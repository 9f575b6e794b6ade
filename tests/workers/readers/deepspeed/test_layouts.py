"""Checkpoints that DeepSpeed wrote, against the weights that its running engine held.

They come from releases 0.14 and 0.20, trained on CPU in bf16 and float32. Lightning's folder is imitated.
"""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from ckptforge_workers import convert, load
from tests.support.checks import EXAMPLE, assert_identical, read_model, refused, save_model
from tests.workers.readers.deepspeed.kit import (
    FIXTURES,
    FUNCTION_LAYER,
    copy_of,
    edited,
    live_weights,
    opened,
    read,
    widened,
)

WHOLE = [
    "stage0",
    "stage1-bf16-optimizer",
    "stage2",
    "stage3",
    "release-0.14-stage3",
    "moe",
    "moe-data-first",
    "pipeline",
    "autotp",
    "autotp-universal",
    "universal-stage3",
]


def parameters_rounded(name):
    buffers = ("running_mean", "tokens_seen", "mask")
    return {key: item if key in buffers else item.bfloat16().float() for key, item in live_weights(name).items()}


@pytest.mark.parametrize("name", WHOLE)
def test_masters_are_the_engines_weights(name, tmp_path):
    convert(
        {"source": FIXTURES / name, "output": {"uri": tmp_path / "out", "dtype": "float32"}, "allow": FUNCTION_LAYER}
    )
    assert_identical(read_model(tmp_path / "out"), live_weights(name))


@pytest.mark.parametrize("name", WHOLE)
def test_module_weights_are_the_masters_rounded(name):
    assert_identical(read(FIXTURES / name, weights="module"), parameters_rounded(name))


def test_stage0_of_release_0_14_has_masters_only_while_its_rank_files_last(tmp_path):
    folder, tag = copy_of("release-0.14-stage0", tmp_path)
    masters, live = read(folder), live_weights("release-0.14-stage0")
    assert not torch.equal(masters["head.weight"], live["head.weight"])
    assert torch.equal(masters["head.weight"].bfloat16().float(), live["head.weight"])
    for path in tag.glob("*optim_states.pt"):
        path.unlink()
    assert_identical(read(folder), live)


@pytest.mark.parametrize(
    ("name", "ties"),
    [
        ("stage2", {"embed.weight", "head.weight", "output.weight"}),
        ("stage3", {"head.weight", "output.weight"}),
        ("universal-stage3", {"embed.weight", "head.weight"}),
    ],
)
def test_tied_and_twice_registered_tensors_are_one(name, ties):
    assert list(map(set, opened(FIXTURES / name).ties())) == [ties]


@pytest.mark.parametrize("weights", ["master", "module"])
@pytest.mark.parametrize("name", ["stage1-bf16-optimizer", "stage2", "stage3", "universal-stage3"])
def test_trainable_only_drops_the_frozen_tensors_alone(name, weights):
    got = read(FIXTURES / name, trainable_only=True, weights=weights)
    assert live_weights(name).keys() - got.keys() == {"blocks.0.up.weight", "blocks.0.up.bias"}


def test_trainable_only_says_when_it_cannot_know():
    checkpoint = opened(FIXTURES / "stage0", trainable_only=True)
    assert checkpoint.tensors.keys() == live_weights("stage0").keys()
    assert "which tensors were frozen" in checkpoint.origin.findings[0].text


def test_origin_describes_the_run():
    origin = opened(FIXTURES / "autotp").origin
    assert origin.facts == {"stage": 2, "ranks": 4, "step": 3, "layout": "tensor parallel over 2", "release": "0.20.3"}
    assert (origin.trained_dtype.name, origin.frozen_excluded, origin.findings) == ("bfloat16", False, ())
    assert origin.source.tag == "global_step3"


def test_a_pipeline_with_no_file_for_a_layer_is_refused_unless_allowed():
    with refused("incomplete_checkpoint", "no file for layers 2", "missing_layers"):
        load(FIXTURES / "pipeline")


def test_a_frozen_layer_shaped_like_a_tied_module_keeps_its_own_values(tmp_path):
    folder, tag = copy_of("pipeline", tmp_path)
    other = torch.ones(101, 7, dtype=torch.bfloat16)
    torch.save({"weight": other}, tag / "layer_02-model_states.pt")
    assert_identical(read(folder), live_weights("pipeline") | widened({"2.weight": other}))
    with refused("ambiguous_input", "tied_modules.embed"):
        read(folder, weights="module")


def test_client_state_and_extra_state_are_passed_over(tmp_path):
    folder, tag = copy_of("stage0", tmp_path)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states["hyper_parameters"] = tmp_path
        states["module"]["head._extra_state"] = "text"
    assert_identical(read(folder), live_weights("stage0"))
    assert "head._extra_state" in opened(folder).origin.findings[0].text


def test_a_master_that_the_state_dict_omits_is_kept(tmp_path):
    folder, tag = copy_of("stage2", tmp_path)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        del states["module"]["gain"]
    assert_identical(read(folder), live_weights("stage2"))
    assert "gain" in opened(folder).origin.findings[0].text


def test_a_tag_folder_brings_the_config_above_it():
    assert opened(EXAMPLE / "global_step3").config == json.loads((EXAMPLE / "config.json").read_text())


def test_lightnings_folder(tmp_path):
    shutil.copytree(FIXTURES / "stage2/global_step3", tmp_path / "last.ckpt/checkpoint")
    assert_identical(read(tmp_path / "last.ckpt"), live_weights("stage2"))


def test_choosing_a_tag(tmp_path):
    folder, _ = copy_of("stage2", tmp_path)
    shutil.copytree(FIXTURES / "stage3/global_step3", folder / "best")
    assert opened(folder).origin.facts["stage"] == 2
    assert opened(folder, tag="best").origin.facts["stage"] == 3
    (folder / "latest").write_text("best\r\n", encoding="utf-16")
    assert opened(folder).origin.source.tag == "best"
    with refused("source_not_found", "best, global_step3"):
        opened(folder, tag="worst")
    (folder / "latest").write_text("deleted")
    with refused("incomplete_checkpoint", "'deleted'", "best, global_step3"):
        opened(folder)
    (folder / "latest").write_bytes(b"\xc3\x28\xc3")
    with refused("corrupt_checkpoint", "latest"):
        opened(folder)
    (folder / "latest").unlink()
    with refused("ambiguous_input", "best, global_step3"):
        opened(folder)


def test_checkpoint_chooses_among_numbered_tags(tmp_path):
    folder, _ = copy_of("stage2", tmp_path)
    shutil.copytree(FIXTURES / "stage3/global_step3", folder / "global_step10")
    assert_identical(read(folder, checkpoint=10), live_weights("stage3"))
    assert opened(folder, checkpoint="latest").origin.source.tag == "global_step3"
    with refused("source_not_found", "no global_step4", "global_step3, global_step10"):
        opened(folder, checkpoint=4)
    (folder / "latest").unlink()
    assert opened(folder, checkpoint="latest").origin.source.tag == "global_step10"


def test_a_published_model_may_keep_a_stray_latest(tmp_path):
    save_model(tmp_path, {"weight": torch.ones(2)})
    (tmp_path / "latest").write_text("global_step9")
    assert opened(tmp_path).origin.format == "safetensors"


def test_partitions_win_over_a_trainers_exported_weights(tmp_path):
    folder, _ = copy_of("stage2", tmp_path)
    save_model(folder, {"weight": torch.ones(2)})
    assert_identical(read(folder), live_weights("stage2"))


def test_reading_never_imports_deepspeed():
    code = "import sys, ckptforge_workers as w; w.load(sys.argv[1]); sys.exit('deepspeed' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, FIXTURES / "stage2"], check=True, capture_output=True)
