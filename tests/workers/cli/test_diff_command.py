import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from ckptforge_workers import convert
from ckptforge_workers.cli.app import app
from ckptforge_workers.engine.comparison import compare
from ckptforge_workers.tensors import LazyTensor
from tests.support.checks import EXAMPLE, EXAMPLE_WEIGHTS, save_model
from tests.workers.engine.models import save_tiny


def diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)])


def pair(folder, a, b):
    return save_model(folder / "a", a), save_model(folder / "b", b)


def test_a_zero_checkpoint_agrees_with_its_trained_weights():
    result = diff(json.dumps({"uri": str(EXAMPLE), "weights": "master"}), EXAMPLE_WEIGHTS)
    assert (result.exit_code, result.stdout.split(".")[0]) == (0, "The checkpoints agree")


def test_a_cast_in_a_bucket_agrees_only_within_its_precision(bucket):
    convert({"source": EXAMPLE_WEIGHTS, "output": {"uri": f"{bucket.uri}/out", "dtype": "bf16"}})
    assert diff(f"{bucket.uri}/out", EXAMPLE_WEIGHTS).exit_code == 1
    result = diff(f"{bucket.uri}/out", EXAMPLE_WEIGHTS, "--rtol", 2**-8)
    assert result.exit_code == 0
    assert "every tensor: bfloat16 in A, float32 in B" in result.stdout


def test_each_kind_of_difference_is_shown_with_layers_folded(tmp_path):
    a = {f"layers.{n}.w": torch.zeros(4) for n in range(4)} | {"old": torch.ones(1), "wide": torch.ones(2, 3)}
    b = {f"layers.{n}.w": torch.eye(4)[0] * (n + 1) for n in range(4)} | {"new": torch.ones(1), "wide": torch.ones(6)}
    result = diff(*pair(tmp_path, a, b), "--atol", 2)
    assert result.exit_code == 1
    assert "Only in A:\n  old\nOnly in B:\n  new\nShapes:\n  wide: [2, 3] in A, [6] in B" in result.stdout
    assert "4  layers.{0..3}.w  (2 of 16 beyond tolerance)" in result.stdout


VALUES = st.sampled_from([0.0, -0.0, 1.0, 1.25, -3.0, 100.0, torch.nan, torch.inf, -torch.inf])


@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=6), st.sampled_from([0, 1]), st.sampled_from([0, 0.2]))
def test_tolerance_is_that_of_isclose(tmp_path_factory, values, atol, rtol):
    a, b = torch.tensor(values).T
    folders = pair(tmp_path_factory.mktemp("pair"), {"w": a.half()}, {"w": b})
    result = diff(*folders, "--atol", atol, "--rtol", rtol, "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    beyond = int((~torch.isclose(a.double(), b.double(), rtol, atol, equal_nan=True)).sum())
    assert report["values"].get("w", {}).get("beyond_tolerance", 0) == beyond
    assert result.exit_code == min(1, beyond)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
        (torch.tensor(True), torch.tensor(False)),
        (torch.tensor([1j]), torch.tensor([9j])),
        (torch.tensor([1.0]).to(torch.float8_e4m3fn), torch.tensor([8.0]).to(torch.float8_e4m3fn)),
        (torch.tensor([1e308], dtype=torch.float64), torch.tensor([-1e308], dtype=torch.float64)),
    ],
)
def test_every_dtype_is_compared(a, b, tmp_path):
    folders = pair(tmp_path, {"w": a, "empty": torch.ones(0)}, {"w": b, "empty": torch.ones(0)})
    assert diff(*folders, "--atol", 2).exit_code == 1
    assert diff(folders[0], folders[0]).exit_code == 0


def test_a_large_tensor_is_read_in_pieces_to_its_end(tmp_path, monkeypatch):
    a, sizes, read = torch.zeros(1, 3_000_001), [], LazyTensor.read
    b = a.clone()
    b[0, -1] = 0.5
    monkeypatch.setattr(LazyTensor, "read", lambda self, *span: sizes.append(span[1] - span[0]) or read(self, *span))
    found = compare(*pair(tmp_path, {"w": a}, {"w": b})).values["w"]
    assert (found.elements, found.unequal, found.max_abs) == (3_000_001, 1, 0.5)
    assert max(sizes) <= 2**20


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM", "BartForConditionalGeneration"])
@pytest.mark.parametrize("as_copies", [False, True])
def test_a_tied_head_that_was_left_out_is_no_difference(name, as_copies, tmp_path):
    weights = save_tiny(name, tmp_path / "saved").state_dict()
    torch.save({key: value.clone() for key, value in weights.items()} if as_copies else weights, tmp_path / "all.pt")
    for sides in [(tmp_path / "saved", tmp_path / "all.pt"), (tmp_path / "all.pt", tmp_path / "saved")]:
        found = compare(*sides)
        assert found.agree, found
        assert found.tied


def test_a_head_is_a_difference_when_it_is_not_the_embedding_or_not_tied(tmp_path):
    embedding = {"model.embed_tokens.weight": torch.ones(4, 2)}
    trained = save_model(tmp_path / "trained", embedding | {"lm_head.weight": torch.zeros(4, 2)})
    tied = save_model(tmp_path / "tied", embedding, {"tie_word_embeddings": True})
    headless = save_model(tmp_path / "headless", embedding, {"tie_word_embeddings": False})
    unsaid = save_model(tmp_path / "unsaid", embedding, {"model_type": "llama"})
    assert compare(trained, unsaid).only_in_a == ["lm_head.weight"]
    assert list(compare(trained, tied).values) == compare(trained, headless).only_in_a == ["lm_head.weight"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["/no/such/model"], "source_not_found"), ([EXAMPLE, "--atol", "nan"], "invalid_recipe")],
)
def test_what_cannot_be_compared_has_its_own_status(arguments, code):
    result = diff(EXAMPLE, *arguments, "--json")
    assert (result.exit_code, json.loads(result.stdout)["error"]["code"]) == (2, code)


def test_configs_must_mean_the_same(tmp_path):
    configs = {"unsaid": {}, "stated": {"rope_theta": 1e4, "use_cache": False}, "other": {"rope_theta": 5e5}}
    for name, config in configs.items():
        save_model(tmp_path / name, {"w": torch.ones(1)}, {"model_type": "llama", **config})
    assert diff(tmp_path / "unsaid", tmp_path / "stated").exit_code == 0
    result = diff(tmp_path / "unsaid", tmp_path / "other")
    assert result.exit_code == 1
    assert "rope_parameters.rope_theta: 10000.0 in A, 500000.0 in B" in result.stdout
