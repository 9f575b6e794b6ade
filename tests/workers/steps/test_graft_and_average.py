import pytest
import torch

from ckptforge_workers import load
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.steps.kit import ENCODER, Run, allowed, assert_same_logits, build, pickled, reloaded, saved

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def tied_llama(seed):
    return build("LlamaForCausalLM", seed=seed, tie_word_embeddings=True)


@pytest.mark.parametrize("match", ["mlp", "embed_tokens"])
def test_graft_equals_a_partial_load_state_dict(tmp_path, match):
    model, donor = tied_llama(0), tied_llama(1)
    step = {"op": "graft", "donor": saved(donor, tmp_path / "donor"), "match": match}
    run = Run(pickled(model, tmp_path / "in"), step)
    model.load_state_dict({name: value for name, value in donor.state_dict().items() if match in name}, strict=False)
    assert_same_logits(reloaded(type(model), run.folder), model)
    assert HEAD not in run.tensors
    assert not run.warnings


def test_a_grafted_head_leaves_the_embedding_and_unties_the_config(tmp_path):
    model, head = tied_llama(0), torch.randn(50, 16)
    source = pickled(model, tmp_path / "in")
    step = {"op": "graft", "donor": save_model(tmp_path / "donor", {HEAD: head})}
    run = Run(source, step)
    assert run.config["tie_word_embeddings"] is False
    assert torch.equal(run.tensors[HEAD], head)
    assert torch.equal(run.tensors[EMBEDDING], model.lm_head.weight)
    assert not run.warnings


def test_graft_takes_the_replaced_dtype_and_keeps_the_side_files(tmp_path):
    given = {"w": torch.randn(3), "ids": torch.arange(3, dtype=torch.int32), "new": torch.randn(2).half()}
    old = {"c.w": torch.zeros(3).bfloat16(), "c.ids": torch.zeros(3).long()}
    donor = save_model(tmp_path / "donor", given, {"from": "donor"})
    source = save_model(tmp_path / "in", old, {"from": "source"})
    run = Run(source, {"op": "graft", "donor": donor, "prefix": "c.", "add": True})
    assert_identical(run.tensors, {"c.w": given["w"].bfloat16(), "c.ids": torch.arange(3), "c.new": given["new"]})
    assert run.config == {"from": "source"}


@pytest.mark.parametrize(
    ("given", "options", "code", "words"),
    [
        ({"c.w": torch.zeros(4)}, {}, "shape_mismatch", "c.w is [4] in the donor"),
        ({"c.w": torch.zeros(3, dtype=torch.int8)}, {}, "unsupported_feature", "int8"),
        ({"w": torch.zeros(3)}, {}, "tensor_not_found", "under 'c.'"),
        ({"w": torch.zeros(3)}, {"optional": True}, "tensor_not_found", "add: true"),
        ({"c.w": torch.zeros(3)}, {"match": "connector"}, "tensor_not_found", "'connector'"),
    ],
)
def test_graft_refusals(tmp_path, given, options, code, words):
    source = save_model(tmp_path / "in", {"c.w": torch.ones(3)})
    with refused(code, words):
        load(source, [{"op": "graft", "donor": save_model(tmp_path / "donor", given), **options}])


@pytest.mark.parametrize("formats", [(saved, pickled), (pickled, saved), (pickled, pickled)])
def test_average_across_formats_keeps_the_tie(tmp_path, formats):
    first, second = tied_llama(0), tied_llama(1)
    step = {"op": "average", "others": [formats[1](second, tmp_path / "other")], "weights": [3, 1]}
    run = Run(formats[0](first, tmp_path / "in"), step)
    ones, others = first.state_dict(), second.state_dict()
    want = {name: (0.75 * ones[name].double() + 0.25 * others[name].double()).float() for name in ones if name != HEAD}
    assert_identical(run.tensors, want)
    assert not run.warnings


def test_the_mean_of_equal_checkpoints_is_exact_and_integers_are_the_sources(tmp_path):
    tensors = {"w": torch.randn(999), "half": torch.randn(7).half(), "scalar": torch.tensor(0.1), "no": torch.ones(0)}
    source = save_model(tmp_path / "in", {**tensors, "count": torch.tensor([5])})
    other = save_model(tmp_path / "other", {**tensors, "count": torch.tensor([9])})
    assert_identical(load(source, [{"op": "average", "others": [other, other]}]), read_model(source))


@pytest.mark.parametrize(
    ("other", "options", "code", "words"),
    [
        ({"a": torch.ones(2)}, {}, "tensor_not_found", "has no b"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, {}, "tensor_not_found", "source has no c"),
        ({"a": torch.ones(2), "b": torch.ones(1, 2)}, {}, "shape_mismatch", "b is [2]"),
        ({"a": torch.ones(2), "b": torch.ones(2).to(torch.int8)}, {}, "unsupported_feature", "quantized"),
        ({"a": torch.ones(2)}, {"weights": [1, -1]}, "invalid_recipe", "zero"),
        ({"a": torch.ones(2)}, {"weights": [1e308, 1e308]}, "invalid_recipe", "finite"),
        ({"a": torch.ones(2)}, {"weights": [1]}, "invalid_recipe", "one entry"),
    ],
)
def test_average_refusals(tmp_path, other, options, code, words):
    source = save_model(tmp_path / "in", {"a": torch.ones(2), "b": torch.ones(2)})
    with refused(code, words):
        load(source, [{"op": "average", "others": [save_model(tmp_path / "other", other)], **options}])


def test_averaging_factors_is_refused(tmp_path):
    source = save_model(tmp_path / "in", {"fc.lora_A.weight": torch.ones(1, 2), "fc.lora_B.weight": torch.ones(2, 1)})
    allowed("averaged_factors", "ambiguous_input", "merge_lora", source, {"op": "average", "others": [source]})


def test_classifiers_whose_labels_are_swapped_are_not_averaged(tmp_path):
    def classifier(name, labels, **config):
        model = build("BertForSequenceClassification", ENCODER, id2label=dict(enumerate(labels)), **config)
        return saved(model, tmp_path / name)

    source, swapped = classifier("in", ["clean", "toxic"]), classifier("swapped", ["toxic", "clean"])
    allowed("other_config", "ambiguous_input", "id2label", source, {"op": "average", "others": [swapped]})
    alike = classifier("alike", ["clean", "toxic"], hidden_dropout_prob=0.3)
    assert not Run(source, {"op": "average", "others": [alike]}).warnings


def test_a_tied_donor_gives_the_head_that_it_does_not_store(tmp_path):
    donor = tied_llama(1)
    source = saved(build("LlamaForCausalLM"), tmp_path / "in")
    run = Run(source, {"op": "graft", "donor": saved(donor, tmp_path / "donor")})
    assert_same_logits(reloaded(type(donor), run.folder), donor)
