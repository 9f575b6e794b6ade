import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptforge import Recipe
from ckptforge.cli.staging import StagedInputs
from ckptforge.storage.folder import FolderStore
from ckptforge_workers import convert, load
from ckptforge_workers.engine.inspection import inspect_source
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.support.synthetic_megatron import Run, random_weights
from tests.workers.readers.megatron.kit import CONFIGS, FIXTURES, run_of, weights_of, with_config

REAL = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))


@pytest.mark.parametrize("name", REAL)
def test_what_megatron_saved_gives_the_logits_that_megatron_gave(name, tmp_path):
    folder = FIXTURES / name
    manifest = convert({"source": {"uri": folder / "run", "base": folder}, "output": tmp_path})
    assert (manifest.source_format, manifest.warnings) == ("megatron", [])
    answers = {key: torch.tensor(value) for key, value in json.loads((folder / "logits.json").read_text()).items()}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(model(answers["ids"]).logits, answers["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", REAL)
def test_what_is_staged_gives_the_same_model(name, bucket):
    source = {"uri": str(FIXTURES / name / "run"), "base": str(FIXTURES / name)}
    staged = StagedInputs(Recipe.parse({"source": source}), bucket.uri, None)
    with staged.uploaded():
        copy = staged.recipe.source.model_dump(mode="json")
    assert copy["uri"].startswith("s3://")
    assert inspect_source(copy).facts == inspect_source(source).facts
    assert_identical(load(copy), load(source))


def test_inspect_needs_no_config_to_show_the_parallel_sizes_and_the_step():
    found = inspect_source({"uri": str(FIXTURES / "qwen3-moe-virtual-stages/run"), "checkpoint": 7})
    sizes = {"tensor_parallel": 2, "pipeline_parallel": 2, "virtual_stages": 2, "expert_parallel": 2}
    assert found.facts == sizes | {"expert_tensor_parallel": 1, "step": 7}
    assert found.tensors["decoder.layers.3.mlp.experts.3.linear_fc2.weight"].shape == (12, 6)


@st.composite
def runs(draw):
    family = draw(st.sampled_from(list(CONFIGS)))
    tensor, pipeline = draw(st.sampled_from([1, 2, 3, 4, 6])), draw(st.integers(1, 3))
    count = pipeline * (draw(st.integers(1, 2)) if pipeline > 1 else 1)
    places = draw(st.lists(st.integers(0, count - 1), min_size=4, max_size=4))  # a stage may have no layer
    layout = {"tensor": tensor, "expert_tensor": tensor, "pipeline": pipeline, "fused_norms": draw(st.booleans())}
    if family in ("qwen3_moe", "mixtral"):
        layout["expert"] = draw(st.sampled_from([1, 2, 3]))
        layout["expert_tensor"] = draw(st.sampled_from([size for size in (1, 2, 3) if tensor % size == 0]))
        layout["experts_as"] = draw(st.sampled_from(["sequential", "transformer_engine", "grouped_gemm"]))
    return run_of(family, stages=tuple(map(places.count, range(count))), **layout)


def assert_loads_as(run, saved):
    loaded = load(with_config(saved, run.config))
    if run.config["tie_word_embeddings"]:
        assert loaded.pop("lm_head.weight") is loaded["model.embed_tokens.weight"]
    assert_identical(loaded, run.weights)


@given(run=runs())
@settings(max_examples=25)
def test_rank_files_of_any_parallel_sizes(tmp_path_factory, run):
    assert_loads_as(run, run.save_rank_files(tmp_path_factory.mktemp("run") / "iter_0000020"))


@given(run=runs(), stacked=st.booleans())
@settings(max_examples=10)
def test_torch_dist_of_any_parallel_sizes(tmp_path_factory, run, stacked):
    assert_loads_as(run, run.save_torch_dist(tmp_path_factory.mktemp("run") / "iter_0000020", stacked))


@pytest.mark.parametrize("sizes", [{"pipeline": 2}, {"expert": 2}, {"pipeline": 2, "expert": 3}])
def test_rank_files_without_args(tmp_path, sizes):
    run = run_of("mixtral", tensor=2, expert_tensor=2, options=None, **sizes)
    assert_loads_as(run, run.save_rank_files(tmp_path / "release"))


def test_the_optimizer_is_not_read(tmp_path):
    run = run_of("mistral", tensor=2)
    masters = {"optimizer": {"fp32_from_fp16_params": [[torch.ones(10**5)]]}}
    saved = run.save_rank_files(tmp_path / "iter_0000020", lambda state, _: state.update(masters))
    (saved / "mp_rank_00/distrib_optim.pt").write_bytes(b"never opened")
    manifest = convert({"source": with_config(saved, run.config), "output": tmp_path / "out"})
    assert manifest.stats.bytes_read < 4 * 10**5
    assert_identical(read_model(tmp_path / "out"), run.weights)


def test_one_group_means_nothing_without_group_query_attention(tmp_path):
    config = CONFIGS["llama"] | {"num_key_value_heads": 12}
    run = Run(config, random_weights(config), options={"group_query_attention": False, "num_query_groups": 1})
    assert_loads_as(run, run.save_rank_files(tmp_path / "release"))


@pytest.mark.parametrize("option", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_zero_centered_norms_get_their_one(tmp_path, option):
    run = run_of("qwen3", options={option: True})
    loaded = load(with_config(run.save_rank_files(tmp_path / "release"), run.config))
    assert_identical(loaded, {name: value + 1 if "norm" in name else value for name, value in run.weights.items()})


def test_a_tie_follows_the_run_and_not_the_config(tmp_path):
    run = run_of("qwen2")
    source = with_config(run.save_rank_files(tmp_path / "release"), run.config, tie_word_embeddings=False)
    convert({"source": source, "output": tmp_path / "out"})
    expected = run.weights | {"lm_head.weight": run.weights["model.embed_tokens.weight"]}
    assert_identical(read_model(tmp_path / "out"), expected)


def test_a_head_of_its_own_is_kept_whatever_the_options_say(tmp_path):
    run = run_of("mistral", pipeline=2, options={"untie_embeddings_and_output_weights": False})
    assert_loads_as(run, run.save_rank_files(tmp_path / "release"))


def test_a_config_in_the_runs_folder_is_used(tmp_path):
    run = run_of("mistral")
    run.save_rank_files(tmp_path / "iter_0000020")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20")
    (tmp_path / "config.json").write_text(json.dumps(run.config))
    assert_identical(load(tmp_path), run.weights)


def test_megatron_bridge_keeps_its_options_beside_the_weights(tmp_path):
    run = run_of("mistral", options=None)
    saved = run.save_torch_dist(tmp_path / "iter_0000020")
    model = {"tensor_model_parallel_size": 4, "transformer": {"layernorm_zero_centered_gamma": True}}
    (saved / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    source = with_config(saved, run.config)
    assert inspect_source(source).facts["tensor_parallel"] == 4
    assert torch.equal(load(source)["model.norm.weight"], run.weights["model.norm.weight"] + 1)


def test_megatron_bridge_without_a_tracker_and_with_a_tokenizer(tmp_path):
    run = run_of("mistral", options=None)
    saved = run.save_torch_dist(tmp_path / "run/iter_0000020")
    torch.save({"step": torch.tensor(20)}, tmp_path / "run/latest_train_state.pt")
    source = with_config(tmp_path / "run", run.config)
    (saved / "tokenizer").mkdir()
    (saved / "tokenizer/tokenizer_config.json").write_text('{"chat_template": "trained"}')
    (tmp_path / "base/tokenizer_config.json").write_text('{"chat_template": "stale"}')
    convert({"source": source, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), run.weights)
    assert "trained" in (tmp_path / "out/tokenizer_config.json").read_text()


@pytest.mark.parametrize("given", [".", "weights"])
def test_nemo_keeps_its_options_in_its_context(tmp_path, given):
    run = run_of("mistral", options=None)
    run.save_torch_dist(tmp_path / "save/weights")
    (tmp_path / "save/context").mkdir()
    (tmp_path / "save/context/model.yaml").write_text("config: {layernorm_zero_centered_gamma: true}")
    source = with_config(tmp_path / "save" / given, run.config)
    assert torch.equal(load(source)["model.norm.weight"], run.weights["model.norm.weight"] + 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["torch_dcp", "fsdp_dtensor"])
def test_the_formats_of_fsdp(tmp_path, format):
    run = run_of("qwen3_moe", experts_as="transformer_engine")
    state = torch.load(run.save_rank_files(tmp_path / "ranks") / "mp_rank_00/model_optim_rng.pt", weights_only=False)
    if format == "fsdp_dtensor":
        for name in [name for name in state["model"] if "linear_fc1.weight" in name]:
            state["model"][f"{name}_w"], state["model"][f"{name}_v"] = state["model"].pop(name).chunk(2)
        state["model"] = {f"module.{name}": value for name, value in state["model"].items()}
    dcp.save(state | {"optimizer": {"state": state["model"]}}, checkpoint_id=tmp_path / "save")
    assert_loads_as(run, tmp_path / "save")
    assert inspect_source({"uri": str(tmp_path / "save")}).facts["step"] == 20
    state["args"].tensor_model_parallel_size = 2
    dcp.save(state, checkpoint_id=tmp_path / "cut")
    with refused("unsupported_feature", "fsdp_dtensor, with tensor parallelism"):
        load(tmp_path / "cut")


@pytest.mark.parametrize("holder", ["actor", "actor/model"])
def test_verl_from_any_folder_down_to_the_shards(tmp_path, holder):
    run, step = run_of("qwen3", tensor=2, options=None), tmp_path / "global_step_5"
    shards = run.save_torch_dist(step / holder / "dist_ckpt")
    (step / holder / "huggingface").mkdir()
    (step / holder / "huggingface/config.json").write_text(json.dumps(run.config))
    (step / "actor/transformer_config.json").write_text('{"tensor_model_parallel_size": 2}')
    for name in ("data.pt", "data_0.pt"):  # the data loader's state, as PPO and SFT name it
        torch.save({"generator": torch.zeros(8).byte()}, step / name)
    for folder in (tmp_path, step, step / "actor", step / holder, shards):
        assert inspect_source({"uri": str(folder)}).facts == {"tensor_parallel": 2, "ranks": 2, "step": 5}
    assert_identical(load(tmp_path), run.weights)


@pytest.mark.parametrize("holder", ["actor", "actor/model", "model"])
def test_verl_with_weights_only_in_transformers_format(tmp_path, holder):
    step = tmp_path / "global_step_5"
    save_model(step / holder / "huggingface", weights_of("qwen3"), CONFIGS["qwen3"])
    (step / holder.removesuffix("model") / "transformer_config.json").write_text("{}")
    torch.save({"generator": torch.zeros(8).byte()}, step / "data.pt")
    assert convert({"source": tmp_path, "output": tmp_path / "out"}).check.model_class == "Qwen3ForCausalLM"
    assert_identical(read_model(tmp_path / "out"), weights_of("qwen3"))


@pytest.mark.parametrize("whole_base", [False, True])
def test_a_value_head_makes_a_classifier(tmp_path, whole_base):
    weights = {name: value for name, value in weights_of("mistral").items() if name != "lm_head.weight"}
    run = run_of("mistral", weights=weights | {"score.weight": torch.randn(1, 10).bfloat16()}, tensor=2)
    source = with_config(run.save_rank_files(tmp_path / "release"), run.config)
    if whole_base:
        save_model(tmp_path / "base", random_weights(run.config, seed=1))
    manifest = convert({"source": source, "output": tmp_path / "out"})
    assert manifest.check.model_class == "MistralForSequenceClassification"
    assert_identical(read_model(tmp_path / "out"), run.weights)


@pytest.mark.parametrize("save", [Run.save_rank_files, Run.save_torch_dist])
def test_requests_do_not_grow_with_the_rows_of_tensors_that_are_cut_by_columns(tmp_path, monkeypatch, save):
    requests, read_into = [], FolderStore.read_into
    monkeypatch.setattr(FolderStore, "read_into", lambda *given: (requests.append(1), read_into(*given))[1])
    counts = []
    for rows in (10, 4000):
        config = CONFIGS["mistral"] | {"hidden_size": rows}
        run = Run(config, random_weights(config), tensor=4)
        source = with_config(save(run, tmp_path / str(rows) / "release"), config)
        requests.clear()
        load(source, [{"op": "keep", "match": "(o|down)_proj"}])
        counts.append(len(requests))
    assert counts[1] <= 1.5 * counts[0]
