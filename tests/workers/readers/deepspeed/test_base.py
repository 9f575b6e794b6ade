"""`base` gives what a checkpoint left out, under one spelling, and never a stale value without a word."""

import pytest
import torch
from safetensors.torch import load_file

from ckptforge.schemas.manifest import LineageEntry
from ckptforge_workers import convert
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.readers.base import with_base
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.support.synthetic_zero import write_zero
from tests.workers.readers.deepspeed.kit import FIXTURES, edited, live_weights, opened, read, widened
from tests.workers.steps.kit import DECODER, ENCODER, build, saved

EMBEDDING, LAYER, HEAD = "model.embed_tokens.weight", "model.layers.0.mlp.weight", "lm_head.weight"
OLD = {EMBEDDING: torch.zeros(5, 2), LAYER: torch.zeros(2, 2), HEAD: torch.zeros(5, 2)}
UNTIED = {"tie_word_embeddings": False}


@pytest.fixture
def join(tmp_path):
    def run(trained, base=OLD, config=UNTIED):
        (tmp_path / "run").mkdir()
        torch.save(trained, tmp_path / "run/trained.pt")
        checkpoint = opened(tmp_path / "run/trained.pt", base=str(save_model(tmp_path / "base", base, config)))
        return {name: tensor.load() for name, tensor in checkpoint.tensors.items()}, checkpoint.origin.findings

    return run


@pytest.mark.parametrize("wrapper", ["", "module.", "_forward_module.model.", "base_model.model.", "_orig_mod."])
def test_names_take_the_bases_spelling(wrapper, join):
    tensors, warnings = join({wrapper + LAYER: torch.ones(2, 2)})
    assert_identical(tensors, OLD | {LAYER: torch.ones(2, 2)})
    assert not warnings


def test_the_familys_renames_are_followed(join):
    base = {"gpt_neox.final_layer_norm.weight": torch.zeros(2), "embed_out.weight": torch.zeros(5, 2)}
    tensors, _ = join({HEAD: torch.ones(5, 2)}, base, {"model_type": "gpt_neox", **UNTIED})
    assert_identical(tensors, base | {"embed_out.weight": torch.ones(5, 2)})


def test_what_the_base_lacks_is_kept_unwrapped_with_a_warning(join):
    tensors, (warning,) = join({f"module.net.{LAYER}": torch.ones(2, 2), "module.net.score.weight": torch.ones(1)})
    assert_identical(tensors, OLD | {LAYER: torch.ones(2, 2), "score.weight": torch.ones(1)})
    assert (warning.error, "score.weight" in warning.text) == (None, True)


def test_what_may_be_the_bases_tensor_under_another_name_is_refused(join):
    _, (doubt,) = join({LAYER: torch.ones(2, 2), "output.weight": torch.ones(5, 2)})
    assert (doubt.code, doubt.error) == ("unmatched_tensors", "ambiguous_input")
    assert HEAD in doubt.text


def test_an_unrelated_base_is_refused(join):
    with refused("ambiguous_input", "encoder.dense.weight"):
        join({"encoder.dense.weight": torch.ones(2, 2), "fc.lora_A.weight": torch.ones(1, 2)})


def test_a_base_of_another_width_is_refused(join):
    with refused("shape_mismatch", LAYER, "[3, 3]"):
        join({LAYER: torch.ones(3, 3)})


def test_a_resized_tensor_wins(join):
    tensors, _ = join({HEAD: torch.ones(6, 2)})
    assert tensors[HEAD].shape == (6, 2)


def test_a_base_may_be_a_config_alone(tmp_path):
    model = build("LlamaForCausalLM")
    model.config.save_pretrained(tmp_path / "base")
    torch.save({f"module.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / "trained.pt")
    convert({"source": {"uri": tmp_path / "trained.pt", "base": tmp_path / "base"}, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), model.state_dict())


def test_a_classifier_takes_the_body_of_a_masked_base_and_not_its_head(tmp_path):
    base, classifier = (build(f"RobertaFor{task}", ENCODER) for task in ("MaskedLM", "SequenceClassification"))
    head = {name: tensor for name, tensor in classifier.state_dict().items() if "classifier" in name or ".1." in name}
    source = {"uri": save_model(tmp_path / "run", head), "base": saved(base, tmp_path / "base")}
    assert convert({"source": source, "output": tmp_path / "out"}).check.model_class == type(classifier).__name__
    body = {name: tensor for name, tensor in base.state_dict().items() if name.startswith("roberta.")}
    assert_identical(read_model(tmp_path / "out"), body | head)


@pytest.mark.parametrize("stored", [[EMBEDDING, LAYER], [EMBEDDING, LAYER, HEAD]])
@pytest.mark.parametrize("trained", [EMBEDDING, HEAD])
def test_a_tied_name_never_keeps_the_bases_value(trained, stored, join):
    tensors, _ = join({trained: torch.ones(5, 2)}, {name: OLD[name] for name in stored}, {"tie_word_embeddings": True})
    assert tensors[EMBEDDING].all()
    assert tensors.get(HEAD, tensors[EMBEDDING]).all()


def test_side_files_come_along_and_the_checkpoints_win(tmp_path):
    base = save_model(tmp_path / "base", OLD, {"from": "base"})
    (base / "tokenizer.json").write_text("{}")
    run = save_model(tmp_path / "run", {LAYER: torch.ones(2, 2)}, {"from": "run", **UNTIED})
    manifest = convert({"source": {"uri": run, "base": base}, "output": {"uri": tmp_path / "out"}})
    assert {file.name for file in manifest.files} == {"config.json", "tokenizer.json", "model.safetensors"}
    assert opened(tmp_path / "out").config["from"] == "run"
    assert_identical(read_model(tmp_path / "out"), OLD | {LAYER: torch.ones(2, 2)})


def test_lineage_is_joined(tmp_path):
    model = opened(save_model(tmp_path, OLD))
    first, second = (LineageEntry(op="merge_lora", sha256=name * 64, adapter=name) for name in "ab")
    trained, base = (Checkpoint(model.tensors, model.origin, {}, lineage) for lineage in [(first, second), (first,)])
    assert with_base(trained, base).lineage == (first, second)


def test_an_excluded_tied_embedding_comes_from_the_base():
    folder = FIXTURES / "stage3-excluded"
    with refused("incomplete_checkpoint", "`base`"):
        read(folder)
    live = live_weights("stage3-excluded")
    del live[HEAD]  # the base's config ties it
    assert_identical(read(folder, base=str(folder / "base")), live)


def test_a_trainers_lora_run_keeps_its_factors_beside_the_base():
    folder = FIXTURES / "trainer-lora"
    base = widened(load_file(folder / "base/model.safetensors"))
    tensors = read(folder, base=str(folder / "base"))
    factors = {name: tensors.pop(name) for name in list(tensors) if ".lora_" in name}
    assert_identical(tensors, base)
    assert len(factors) == 8
    assert all(factor.any() for factor in factors.values())  # the adapter file beside the partitions is empty


def test_a_parameter_that_stage_3_never_saved_needs_the_base(tmp_path):
    tag = write_zero(tmp_path / "run", {LAYER: torch.ones(2, 2)}, 3, 1)
    with edited(next(tag.glob("*model_states.pt"))) as states:
        states["module"][HEAD] = torch.empty(0)
    with refused("incomplete_checkpoint", HEAD):
        read(tag)
    with refused("incomplete_checkpoint", HEAD, "nor its base"):
        read(tag, base=str(save_model(tmp_path / "lacking", {LAYER: OLD[LAYER]})))
    assert_identical(read(tag, base=str(save_model(tmp_path / "base", OLD))), OLD | {LAYER: torch.ones(2, 2)})


@pytest.mark.parametrize(
    ("base", "trained", "sizes"),
    [
        ("BertForMaskedLM", "BertForTokenClassification", ENCODER),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", DECODER),
    ],
)
def test_a_classifier_stays_one_on_a_base_with_a_tied_head(tmp_path, base, trained, sizes):
    model = build(trained, sizes, num_labels=3)
    torch.save(model.state_dict(), tmp_path / "trained.pt")
    source = {
        "uri": tmp_path / "trained.pt",
        "base": saved(build(base, sizes, tie_word_embeddings=True), tmp_path / "base"),
    }
    assert convert({"source": source, "output": tmp_path / "out"}).check.model_class == trained
    assert_identical(read_model(tmp_path / "out"), model.state_dict())
