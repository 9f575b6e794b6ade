import pytest
import torch
from safetensors.torch import save_file

from ckptforge_workers import load
from tests.support.checks import assert_identical, refused, save_model
from tests.workers.steps.kit import ENCODER, Run, assert_same_logits, build, reloaded, saved

DENSIFY = {"op": "densify_blockdiag"}
FC1 = "encoder.layer.0.mlp.fc1"


def through_blocks(features, blocks):
    """What a block-diagonal layer computes: each share of the padded features meets one block."""
    count, _, width = blocks.shape
    padded = torch.nn.functional.pad(features, (0, count * width - features.shape[-1]))
    return torch.einsum("nkp,kqp->nkq", padded.view(-1, count, width), blocks)


def through_monarch(features, first, second):
    middle = through_blocks(features, first).reshape(len(features), -1, len(second)).transpose(1, 2)
    return through_blocks(middle.flatten(1), second).transpose(1, 2).flatten(1)


def test_a_padded_bert_gives_the_logits_of_its_block_layers(tmp_path):
    model = build("BertForMaskedLM", ENCODER, intermediate_size=22)
    source = saved(model, tmp_path / "in")
    stored = load(source)
    for name, layer in model.named_modules():
        if name.endswith(("intermediate.dense", "0.output.dense", "1.output.dense")):
            blocks = stored[f"{name}.weight"] = torch.randn(3, *(-(-size // 3) for size in layer.weight.shape))
            layer.weight.copy_(through_blocks(torch.eye(layer.in_features), blocks).flatten(1).T[: layer.out_features])
    save_file(stored, source / "model.safetensors")
    with refused("shape_mismatch", "`shapes`"):
        Run(source, DENSIFY)
    shapes = [{"match": "intermediate", "shape": [22, 16]}, {"match": "dense", "shape": [16, 22]}]
    assert_same_logits(reloaded(type(model), Run(source, {**DENSIFY, "shapes": shapes}).folder), model)


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [((4, 3, 5), (4, 6, 3), (24, 20)), ((2, 6, 4), (3, 5, 4), (13, 7)), ((8, 8, 128), (8, 100, 8), (795, 1020))],
)
def test_monarch_equals_the_identity_pushed_through_the_layer(tmp_path, first, second, shape):
    factors = {"x.blkdiag1": torch.randn(first), "x.blkdiag2": torch.randn(second)}
    dense = load(save_model(tmp_path, factors), [{**DENSIFY, "shapes": [{"match": r"x\.weight", "shape": shape}]}])
    want = through_monarch(torch.eye(shape[1]), *factors.values()).T[: shape[0]]
    torch.testing.assert_close(dense, {"x.weight": want}, rtol=1e-5, atol=1e-5)


def test_blocks_keep_their_bits_and_other_3d_tensors_stay(tmp_path):
    stored = {f"{FC1}.weight": torch.randn(4, 300, 100).bfloat16(), "conv.weight": torch.randn(4, 4, 3).bfloat16()}
    run = Run(save_model(tmp_path / "in", stored, {"use_monarch_mlp": True}), DENSIFY, memory_budget=4096)
    assert_identical(run.tensors, {**stored, f"{FC1}.weight": torch.block_diag(*stored[f"{FC1}.weight"])})
    assert run.config == {"use_monarch_mlp": False}
    assert "already dense" in Run(run.folder, DENSIFY).warnings


def test_a_shape_that_matches_nothing_is_pointed_out(tmp_path):
    source = save_model(tmp_path / "in", {f"{FC1}.weight": torch.ones(2, 2, 2)})
    assert "'fc_1'" in Run(source, {**DENSIFY, "shapes": [{"match": "fc_1", "shape": [3, 3]}]}).warnings


@pytest.mark.parametrize(
    ("shapes", "crop", "code", "words"),
    [
        ({"x.blkdiag1": (2, 2, 2)}, None, "incomplete_checkpoint", "x.blkdiag2"),
        ({"x.blkdiag2": (2, 2, 2)}, None, "incomplete_checkpoint", "x.blkdiag1"),
        ({"x.blkdiag1": (2, 2, 2), "x.blkdiag2": (2, 2, 3)}, None, "shape_mismatch", "takes 6"),
        ({"x.blkdiag1": (2, 2, 2), "x.blkdiag2": (4, 4)}, None, "shape_mismatch", "x.blkdiag2"),
        ({"x.blkdiag1": (2, 2, 2), "x.blkdiag2": (2, 2, 2), "x.weight": (4, 4)}, None, "invalid_recipe", "x.weight"),
        ({f"{FC1}.weight": (2, 3, 3)}, [4, 6], "shape_mismatch", "[6, 6]"),
        ({f"{FC1}.weight": (2, 3, 3)}, [6, 7], "shape_mismatch", "[6, 6]"),
        ({f"{FC1}.weight": (0, 3, 3)}, None, "shape_mismatch", "blocks"),
        ({"conv.weight": (2, 3, 3)}, None, "tensor_not_found", "match"),
    ],
)
def test_refusals(tmp_path, shapes, crop, code, words):
    source = save_model(tmp_path, {name: torch.ones(shape) for name, shape in shapes.items()})
    with refused(code, words):
        load(source, [{**DENSIFY, "shapes": [{"match": ".", "shape": crop}] if crop else []}])
