import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptforge_workers import load
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.steps.kit import ENCODER, Run, allowed, build, pickled, reloaded, saved

UNSPLIT = {"op": "unsplit_frozen"}
BOTH = ["model.embed_tokens.weight", "lm_head.weight"]


def split(at, tensors=BOTH, **options):
    return {"op": "split_frozen", "tensors": tensors, "at": at, **options}


@given(
    rows=st.integers(2, 40),
    style=st.sampled_from(["frozen_trainable", "additional"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8]),
    data=st.data(),
)
def test_unsplit_undoes_split(tmp_path_factory, rows, style, dtype, data):
    shapes = {"wte.weight": (rows, 3), "a.lm_head.weight": (rows, 5), "a.lm_head.bias": (rows,), "other": (2,)}
    tensors = {name: (9 * torch.randn(shape)).to(dtype) for name, shape in shapes.items()}
    config = {"vocab_size": rows, "additional_vocab_size": 0}
    source = save_model(tmp_path_factory.mktemp("frozen") / "in", tensors, config)
    halves = Run(source, split(data.draw(st.integers(1, rows - 1)), ["wte.weight", "a.lm_head.weight"], style=style))
    assert len(halves.tensors) == (7 if style == "additional" else 6)
    joined = Run(halves.folder, UNSPLIT)
    assert_identical(joined.tensors, tensors)
    assert joined.config == config


def test_idefics_gives_the_same_logits_joined_and_cut_again(tmp_path):
    vision = {"embed_dim": 8, "image_size": 8, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = build("IdeficsForVisionText2Text", ENCODER, additional_vocab_size=4, vision_config=vision)
    joined = Run(saved(model, tmp_path / "in"), UNSPLIT)
    cut = Run(joined.folder, split(51, style="additional"))
    feed = {
        "input_ids": torch.arange(46, 54)[None],
        "pixel_values": torch.randn(1, 1, 3, 8, 8),
        "image_attention_mask": torch.ones(1, 8, 1),
    }
    for run, sizes in ((joined, (54, 0)), (cut, (51, 3))):
        assert (run.config["vocab_size"], run.config["additional_vocab_size"]) == sizes
        torch.testing.assert_close(reloaded(type(model), run.folder)(**feed).logits, model(**feed).logits)


def test_a_tie_survives_both_ways(tmp_path):
    model = build("LlamaForCausalLM", tie_word_embeddings=True)
    halves = Run(pickled(model, tmp_path / "in"), split(40), output={"format": "torch"})
    stored = torch.load(halves.folder / "pytorch_model.bin")
    assert stored["lm_head.linear_trainable.weight"].is_set_to(stored["model.embed_tokens.embedding_trainable.weight"])
    assert_identical(Run(halves.folder, UNSPLIT).tensors, read_model(saved(model, tmp_path / "want")))


def test_m4s_sibling_joins_the_head_in_the_wider_dtype(tmp_path):
    base, more = torch.randn(5, 2).bfloat16(), torch.randn(2, 2)
    config = {"vocab_size": 5, "additional_vocab_size": 2, "text_config": {"vocab_size": 5}}
    run = Run(save_model(tmp_path / "in", {"lm_head.weight": base, "additional_fc.weight": more}, config), UNSPLIT)
    assert_identical(run.tensors, {"lm_head.weight": torch.cat([base.float(), more])})
    assert run.config == {"vocab_size": 7, "additional_vocab_size": 0, "text_config": {"vocab_size": 7}}


def test_a_head_that_the_new_config_does_not_fit_is_refused(tmp_path):
    source = save_model(tmp_path / "in", dict.fromkeys(BOTH, torch.ones(6, 2)), {"vocab_size": 6})
    step = split(4, BOTH[0], style="additional")
    run = allowed("unresized_tensors", "shape_mismatch", "does not fit lm_head.weight", source, step)
    assert run.config == {"vocab_size": 4, "additional_vocab_size": 2}


EXTENDED = {"wte.weight": (4, 2), "wte.additional_embedding.weight": (1, 2)}
HEAD = {"lm_head.weight": (4, 2)}


@pytest.mark.parametrize(
    ("shapes", "step", "code", "words"),
    [
        ({"x.linear_frozen.weight": (2, 2)}, UNSPLIT, "incomplete_checkpoint", "x.linear_trainable.weight is"),
        ({"x.embedding_trainable.weight": (2, 2)}, UNSPLIT, "incomplete_checkpoint", "x.embedding_frozen.weight is"),
        ({"x.additional_embedding.weight": (2, 2)}, UNSPLIT, "incomplete_checkpoint", "x.weight is"),
        ({"additional_fc.weight": (2, 2)}, UNSPLIT, "incomplete_checkpoint", "lm_head.weight is"),
        (
            {"x.weight": (2, 2), "x.bias": (2,), "x.additional_fc.weight": (1, 2)},
            UNSPLIT,
            "incomplete_checkpoint",
            "x.additional_fc.bias is",
        ),
        (EXTENDED | HEAD, UNSPLIT, "incomplete_checkpoint", "lm_head.additional_fc.weight is"),
        (EXTENDED | HEAD | {"additional_fc.weight": (2, 2)}, UNSPLIT, "shape_mismatch", "vocab_size"),
        (EXTENDED | {"wte.weight": (4, 3)}, UNSPLIT, "shape_mismatch", "wte.weight"),
        (HEAD, UNSPLIT, "tensor_not_found", "embedding_frozen"),
        (HEAD, split(0, "lm_head.weight"), "shape_mismatch", "4 rows"),
        (HEAD, split(4, "lm_head.weight"), "shape_mismatch", "4 rows"),
        (HEAD, split(2, optional=True), "tensor_not_found", "model.embed_tokens.weight"),
        ({"table": (4, 2)}, split(2, "table"), "invalid_recipe", ".weight"),
        (EXTENDED, split(2, "wte.weight", style="additional"), "invalid_recipe", "wte.additional_embedding.weight"),
    ],
)
def test_refusals(tmp_path, shapes, step, code, words):
    source = save_model(tmp_path, {name: torch.ones(shape) for name, shape in shapes.items()}, {"vocab_size": 4})
    with refused(code, words):
        load(source, [step])
