import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from ckptforge_workers import convert, load, plan
from ckptforge_workers.engine.forward.trial import try_model
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.engine.models import save_tiny
from tests.workers.steps.kit import ENCODER, assert_same_logits, build, reloaded, saved
from tests.workers.steps.positions.helpers import read_json, resize, write_json

BART_TABLES = ["model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight"]
LAYOUTS = [lambda rows: rows, lambda rows: rows[None], lambda rows: rows[:, None]]


def step(**fields):
    return {"op": "interpolate_positions", **fields}


@given(
    method=st.sampled_from(["tile", "nearest", "interleave", "linear"]),
    side=st.integers(2, 4),
    factor=st.integers(1, 3),
    length=st.integers(1, 40),
    prefix=st.integers(0, 2),
    lay_out=st.sampled_from(LAYOUTS),
    corners=st.booleans(),
)
def test_each_method_follows_its_formula(tmp_path_factory, method, side, factor, length, prefix, lay_out, corners):
    n, corners = side**2, corners and method == "linear"
    table = torch.randn(prefix + n, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    rows = table[prefix:]
    if method == "interleave" or (method == "tile" and length > n):
        length = n * factor**2
    index, wide = torch.arange(length), side * factor
    if method == "linear":
        want = interpolate(rows.float().T[None], length, mode="linear", align_corners=corners)[0].T.bfloat16()
    else:
        cell = index // wide // factor * side + index % wide // factor
        want = rows[{"tile": index % n, "nearest": index * n // length, "interleave": cell}[method]]
    source = save_model(tmp_path_factory.mktemp("in"), {"pos_encoder.pe": lay_out(table)})
    got = load(source, [step(length=length, method=method, prefix_rows=prefix, align_corners=corners)])
    assert_identical(got, {"pos_encoder.pe": lay_out(torch.cat([table[:prefix], want]))})


@pytest.mark.parametrize(
    ("name", "changes", "length", "field", "value"),
    [
        ("BertForMaskedLM", {}, 48, "max_position_embeddings", 48),
        ("BertForMaskedLM", {}, 10, "max_position_embeddings", 10),
        ("RobertaModel", {}, 44, "max_position_embeddings", 46),
        ("RobertaModel", {"pad_token_id": 3}, 40, "max_position_embeddings", 44),
        ("MPNetModel", {}, 44, "max_position_embeddings", 46),
        ("OPTForCausalLM", {}, 48, "max_position_embeddings", 48),
        ("GPT2LMHeadModel", {}, 48, "n_positions", 48),
    ],
)
def test_a_tiled_model_runs_at_its_length_and_as_before_on_short_inputs(name, changes, length, field, value, tmp_path):
    before = save_tiny(name, tmp_path / "in", **changes)
    manifest = resize(tmp_path / "in", tmp_path / "out", length=length)
    after, tokens = type(before).from_pretrained(tmp_path / "out"), torch.arange(4, 4 + length)[None] % 40 + 4
    assert read_json(tmp_path / "out")[field] == value
    assert after(tokens)[0].shape[1] == length
    torch.testing.assert_close(after(tokens[:, :9])[0], before(tokens[:, :9])[0])
    assert any("fine-tuning" in warning for warning in manifest.warnings) == (length > 24)


@pytest.mark.parametrize(("chosen", "length", "want"), [(8, 16, 16), (6, 16, 6), (6, 4, 4)])
def test_tokenizer_limits_follow(chosen, length, want, tmp_path):
    source, out = save_model(tmp_path / "in", {"wpe.weight": torch.ones(8, 2)}), tmp_path / "out"
    write_json(source, "tokenizer_config.json", {"model_max_length": 10**30})
    write_json(source, "sentence_bert_config.json", {"max_seq_length": chosen})
    write_json(source, "tokenizer.json", {"truncation": {"max_length": chosen}, "padding": None})
    resize(source, out, length=length)
    assert read_json(out, "tokenizer_config.json") == {"model_max_length": length}
    assert read_json(out, "sentence_bert_config.json") == {"max_seq_length": want}
    assert read_json(out, "tokenizer.json") == {"truncation": {"max_length": want}, "padding": None}


def test_a_sentence_model_stops_cutting_texts_short_and_generation_follows(tmp_path):
    source, out = save_model(tmp_path / "in", {"wpe.weight": torch.ones(8, 2)}), tmp_path / "out"
    write_json(source, "modules.json", [])
    write_json(source, "sentence_bert_config.json", {"max_seq_length": 4})
    write_json(source, "generation_config.json", {"max_length": 8})
    resize(source, out, length=16)
    assert read_json(out, "sentence_bert_config.json") == {"max_seq_length": 16}
    assert read_json(out, "generation_config.json") == {"max_length": 16}


def test_buffers_follow_and_ties_and_casts_are_kept(tmp_path):
    table = torch.ones(4, 2)
    tensors = {"a.wpe.weight": table, "b.wpe.weight": table, "b.position_ids": torch.arange(4).int()}
    tensors |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.c_attn.bias": torch.ones(1, 1, 4, 4)}
    torch.save(tensors, tmp_path / "in.pt")
    got = load(tmp_path / "in.pt", [{"op": "cast", "dtype": "fp16", "match": "wpe"}, step(length=8)], dtype="bf16")
    assert got.keys() == tensors.keys() - {"h.0.attn.bias"}
    assert got["a.wpe.weight"] is got["b.wpe.weight"]
    assert got["a.wpe.weight"].dtype == torch.float16
    assert_identical({"ids": got["b.position_ids"]}, {"ids": torch.arange(8)[None]})


def test_tables_that_share_a_field_must_end_equally_long(tmp_path):
    save_tiny("BartForConditionalGeneration", tmp_path / "in")
    first, second = (step(length=48, tensors=name) for name in BART_TABLES)
    for later in ([], [second | {"length": 72}], [{"op": "strip_prefix", "prefix": "model."}]):
        with refused("shape_mismatch", "decoder.embed_positions.weight"):
            plan({"source": tmp_path / "in", "steps": [first, *later]})
    plan({"source": tmp_path / "in", "steps": [first, {"op": "drop", "match": "decoder"}]})
    convert({"source": tmp_path / "in", "steps": [first, second], "output": tmp_path / "two"})
    resize(tmp_path / "in", tmp_path / "one", length=48, tensors=BART_TABLES)
    assert_identical(read_model(tmp_path / "one"), read_model(tmp_path / "two"))
    assert try_model(tmp_path / "two") == ""


def test_whisper_has_a_field_for_each_side_and_its_extractor_follows(tmp_path):
    save_tiny("WhisperForConditionalGeneration", tmp_path / "in")
    hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(tmp_path / "in")
    out, steps = tmp_path / "out", [step(length=100, tensors=BART_TABLES[0]), step(length=48, tensors=BART_TABLES[1])]
    convert({"source": tmp_path / "in", "steps": steps, "output": out})
    assert (read_json(out)["max_source_positions"], read_json(out)["max_target_positions"]) == (100, 48)
    features = hf.WhisperFeatureExtractor.from_pretrained(out)([0.0] * 800, sampling_rate=16000).input_features
    assert features[0].shape == (8, 200)
    assert try_model(out) == ""


@pytest.mark.parametrize(
    ("name", "table", "section"),
    [
        ("CLIPModel", "text_model.embeddings.position_embedding.weight", "text_config"),
        ("VisionEncoderDecoderModel", "decoder.model.decoder.embed_positions.weight", "decoder"),
    ],
)
def test_a_tower_has_its_own_config(name, table, section, tmp_path):
    save_tiny(name, tmp_path / "in")
    resize(tmp_path / "in", tmp_path / "out", length=48, tensors=table)
    assert read_json(tmp_path / "out")[section]["max_position_embeddings"] == 48
    assert try_model(tmp_path / "out") == ""


def test_a_shifted_roberta_is_the_same_model_as_a_bert(tmp_path):
    roberta, tokens = save_tiny("RobertaModel", tmp_path / "in"), torch.arange(4, 26)[None]
    shift = {"op": "shift_positions", "from_offset": 2, "to_offset": 0}
    steps = [shift, {"op": "set_config", "values": {"model_type": "bert"}}]
    convert({"source": tmp_path / "in", "steps": steps, "output": tmp_path / "out"})
    torch.testing.assert_close(hf.BertModel.from_pretrained(tmp_path / "out")(tokens)[0], roberta(tokens)[0])
    table = load(tmp_path / "in", [shift | {"to_offset": 3}])["embeddings.position_embeddings.weight"]
    assert torch.equal(table, torch.cat([torch.zeros(3, 16), roberta.embeddings.position_embeddings.weight[2:]]))
    with refused("shape_mismatch", "from_offset"):
        load(tmp_path / "in", [shift | {"from_offset": 24}])


@pytest.mark.parametrize("method", ["tile", "linear", "interleave"])
def test_the_bytes_do_not_depend_on_the_budget(method, tmp_path):
    source = save_model(tmp_path / "in", {"wpe.weight": torch.randn(1026, 300)})
    recipe = {"source": source, "steps": [step(length=4096, method=method, prefix_rows=2)]}
    small, large = (convert(recipe | {"output": tmp_path / size}, memory_budget=size) for size in ("1MiB", "1GiB"))
    assert small.files == large.files


@pytest.mark.parametrize(
    ("name", "config", "fields", "code", "words"),
    [
        ("norm.weight", None, {}, "tensor_not_found", "rope_parameters"),
        ("x_position_embeddings.weight", None, {}, "tensor_not_found", "tensors"),
        ("wpe.weight", None, {"tensors": "wpe"}, "tensor_not_found", "wpe.weight"),
        ("wpe.weight", None, {"length": 12}, "shape_mismatch", "multiple"),
        ("wpe.weight", None, {"method": "interleave"}, "shape_mismatch", "square"),
        ("wpe.weight", None, {"prefix_rows": 8}, "shape_mismatch", "prefix_rows"),
        ("wpe.weight", None, {"length": 2**40}, "limit_exceeded", "wpe.weight"),
        ("wpe.weight", None, {"method": "bicubic"}, "invalid_recipe", "bicubic"),
        ("embed_positions.weight", None, {}, "ambiguous_input", "prefix_rows"),
        ("wpe.weight", {"model_type": "roberta", "pad_token_id": None}, {}, "ambiguous_input", "reserved rows"),
        ("wpe.weight", {"model_type": "novel", "max_position_embeddings": 6}, {}, "ambiguous_input", "prefix_rows"),
        ("pos_embed", {"model_type": "vit", "patch_size": 4}, {}, "shape_mismatch", "image_size"),
    ],
)
def test_refusals(name, config, fields, code, words, tmp_path):
    with refused(code, words):
        load(save_model(tmp_path, {name: torch.ones(8, 2)}, config), [step(**{"length": 16} | fields)])


@pytest.mark.parametrize("table", [torch.ones(1, 4, 4, 2), torch.ones(8), torch.ones(8, 0), torch.ones(8, 2).long()])
def test_a_named_tensor_must_be_a_table(table, tmp_path):
    with refused("shape_mismatch", "[N, D]"):
        load(save_model(tmp_path, {"w": table}), [step(length=16, tensors="w")])


def test_debertas_relative_positions_keep_their_buckets(tmp_path):
    relative = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    model = build("DebertaV2Model", ENCODER, max_position_embeddings=16, **relative)
    resize(saved(model, tmp_path / "in"), tmp_path / "out", length=64)
    assert_same_logits(reloaded(type(model), tmp_path / "out"), model)


def test_token_tables_of_the_same_size_are_only_repeated(tmp_path):
    model = build("CanineModel", ENCODER, max_position_embeddings=64, num_hash_buckets=64, num_hash_functions=2)
    source, table = saved(model, tmp_path / "in"), "char_embeddings.char_position_embeddings.weight"
    for fields in ({"length": 32}, {"length": 128, "method": "linear"}):
        with refused("unsupported_feature", "num_hash_buckets"):
            resize(source, tmp_path / "out", tensors=table, **fields)
    resize(source, tmp_path / "out", tensors=table, length=128)
    assert_same_logits(reloaded(type(model), tmp_path / "out"), model)
