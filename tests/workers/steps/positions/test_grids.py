import pytest
import torch
import transformers as hf
from PIL import Image
from torch.nn.functional import interpolate

from ckptforge_workers import convert, load
from ckptforge_workers.engine.forward.trial import try_model
from tests.support.checks import read_model, refused, save_model
from tests.workers.engine.models import DECODER, VISION, save_tiny
from tests.workers.steps.positions.helpers import read_json, resize, write_json

CLIP_TABLE = "vision_model.embeddings.position_embedding.weight"


def box(height, width=None):
    return {"height": height, "width": width or height}


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("ViTForImageClassification", (12, 32), {"interpolate_pos_encoding": True}),
        ("DeiTModel", (24, 24), {"interpolate_pos_encoding": True}),
        ("SiglipVisionModel", (28, 28), {"interpolate_pos_encoding": True}),
        ("Dinov2Model", (8, 8), {}),
        ("Dinov2WithRegistersModel", (28, 28), {}),
    ],
)
def test_the_result_agrees_with_interpolating_at_run_time(name, size, options, tmp_path):
    before, pixels = save_tiny(name, tmp_path / "in", initializer_range=0.5), torch.randn(1, 3, *size)
    manifest = resize(tmp_path / "in", tmp_path / "out", image_size=size)
    after = type(before).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(after(pixels)[0], before(pixels, **options)[0], atol=1e-4, rtol=1e-4)
    assert "fine-tuning" in manifest.warnings[0]


@pytest.mark.parametrize(
    ("before", "size", "after"),
    [
        ({"size": 16}, (24, 24), {"size": 24}),
        ({"size": 16}, (8, 24), {"size": box(8, 24)}),
        ({"size": {"shortest_edge": 16}}, (8, 24), {"size": box(8, 24)}),
        ({"size": 16, "crop_size": 9, "do_center_crop": False}, (24, 24), {"size": 24}),
        ({"size": box(20), "crop_size": 16, "do_center_crop": True}, (24, 24), {"size": box(30), "crop_size": 24}),
        (
            {"size": {"shortest_edge": 9}, "crop_size": box(8), "do_center_crop": True},
            (8, 24),
            {"size": {"shortest_edge": 27}, "crop_size": box(8, 24)},
        ),
    ],
)
def test_the_preprocessor_makes_the_new_size(before, size, after, tmp_path):
    source = save_model(tmp_path / "in", {"pos_embed": torch.ones(17, 2)}, {"image_size": 16, "patch_size": 4})
    write_json(source, "preprocessor_config.json", before)
    write_json(source, "processor_config.json", {"image_processor": before})
    resize(source, tmp_path / "out", image_size=size)
    assert read_json(tmp_path / "out", "preprocessor_config.json") == before | after
    assert read_json(tmp_path / "out", "processor_config.json") == {"image_processor": before | after}
    processor = hf.ViTImageProcessorPil(**before | after)
    assert processor(Image.new("RGB", (50, 70))).pixel_values[0].shape == (3, *size)


def test_a_preprocessor_in_an_unknown_form_is_refused(tmp_path):
    source = save_model(tmp_path / "in", {"pos_embed": torch.ones(16, 2)}, {"image_size": 16, "patch_size": 4})
    write_json(source, "preprocessor_config.json", {"max_pixels": 256})
    with refused("ambiguous_input", "24x24 pixels", "stale_settings"):
        resize(source, tmp_path / "out", image_size=24)


def test_llava_counts_its_image_tokens(tmp_path):
    save_tiny("LlavaForConditionalGeneration", tmp_path / "in")
    resize(tmp_path / "in", tmp_path / "out", grid=[6, 6])
    config = read_json(tmp_path / "out")
    assert (config["image_seq_length"], config["vision_config"]["image_size"]) == (36, 24)


def test_paligemmas_processor_counts_the_new_patches(tmp_path):
    config = {"vision_config": {"image_size": 8, "patch_size": 4}}
    source = save_model(tmp_path / "in", {"vision_tower.position_embedding.weight": torch.randn(4, 2)}, config)
    write_json(source, "preprocessor_config.json", {"size": 8, "image_seq_length": 4})
    resize(source, tmp_path / "out", image_size=12)
    assert read_json(tmp_path / "out", "preprocessor_config.json") == {"size": 12, "image_seq_length": 9}


def test_idefics3_keeps_its_tiles_and_merged_tokens_in_step(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    save_tiny("Idefics3ForConditionalGeneration", source)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
    write_json(source, "processor_config.json", {"image_seq_len": 4, "image_processor": sizes})
    with refused("shape_mismatch", "2x2"):
        resize(source, out, grid=[5, 5])
    resize(source, out, grid=[6, 6])
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 24}}
    assert read_json(out, "processor_config.json") == {"image_seq_len": 9, "image_processor": sizes}
    assert try_model(out) == ""


def test_a_tower_that_leaves_its_default_size_unsaid_gets_the_new_one(tmp_path):
    tensors = {CLIP_TABLE: torch.ones(17, 2), "vision_model.embeddings.class_embedding": torch.ones(2)}
    config = {"vision_config": {"patch_size": 4}, "vision_config_dict": {"image_size": 16}}
    source = save_model(tmp_path / "in", tensors | {"vision_model.embeddings.position_ids": torch.arange(17)}, config)
    resize(source, tmp_path / "out", grid=[6, 6])
    config = read_json(tmp_path / "out")
    assert config["vision_config"]["image_size"] == config["vision_config_dict"]["image_size"] == 24
    assert read_model(tmp_path / "out")["vision_model.embeddings.position_ids"].tolist() == [list(range(37))]


def timm_tensors(rows):
    tokens = {"cls_token": torch.ones(1, 1, 3), "reg_token": torch.ones(1, 4, 3)}
    return {"pos_embed": torch.randn(1, rows, 3), "patch_embed.proj.weight": torch.ones(3, 3, 4, 4), **tokens}


@pytest.mark.parametrize(
    ("prefix", "old", "config", "fields"),
    [
        (5, (4, 4), None, {}),
        (0, (6, 6), None, {}),
        (2, (3, 3), None, {"prefix_rows": 2}),
        (1, (4, 6), None, {"from_grid": [4, 6]}),
        (1, (2, 8), {"pretrained_cfg": {"input_size": [3, 8, 32]}}, {}),
    ],
)
def test_timm_grids_are_found_and_antialiased(prefix, old, config, fields, tmp_path):
    tensors = timm_tensors(prefix + old[0] * old[1])
    resize(save_model(tmp_path / "in", tensors, config), tmp_path / "out", image_size=[24, 16], **fields)
    table = tensors["pos_embed"][0]
    cells = interpolate(table[prefix:].T.reshape(1, 3, *old), (6, 4), mode="bicubic", antialias=True)
    want = torch.cat([table[:prefix], cells.reshape(3, 24).T])[None]
    torch.testing.assert_close(read_model(tmp_path / "out")["pos_embed"], want)
    if config:
        want = {"pretrained_cfg": {"input_size": [3, 24, 16]}, "model_args": {"img_size": [24, 16]}}
        assert read_json(tmp_path / "out") == want


@pytest.mark.parametrize(
    "options", [{"mode": "nearest"}, {"mode": "bilinear", "align_corners": True}, {"mode": "bicubic"}]
)
def test_methods_and_options_reach_torch(options, tmp_path):
    table, fields = torch.randn(16, 3), {"method": options["mode"], "align_corners": "align_corners" in options}
    step = {"op": "interpolate_positions", "grid": [3, 7], "antialias": False, **fields}
    got = load(save_model(tmp_path, {"pos_embed": table}), [step])["pos_embed"]
    torch.testing.assert_close(got, interpolate(table.T.reshape(1, 3, 4, 4), (3, 7), **options).reshape(3, 21).T)


@pytest.mark.parametrize(
    ("rows", "config", "fields", "code", "words"),
    [
        (19, None, {"grid": [6, 6]}, "ambiguous_input", "from_grid"),
        (16, None, {"image_size": 24}, "ambiguous_input", "`grid`"),
        (16, None, {"grid": [6, 6], "from_grid": [5, 5]}, "shape_mismatch", "5x5"),
        (17, None, {"grid": [6, 6], "from_grid": [4, 4], "prefix_rows": 0}, "shape_mismatch", "prefix_rows"),
        (117, {"image_size": 16, "patch_size": 4}, {"grid": [6, 6]}, "ambiguous_input", "101 rows"),
        (16, {"image_size": 2, "patch_size": 4}, {"grid": [6, 6]}, "shape_mismatch", "from_grid"),
        (16, {"image_size": 16, "patch_size": 4}, {"image_size": 22}, "shape_mismatch", "multiple"),
        (16, {"model_type": "dinov2"}, {"grid": [4, 6]}, "unsupported_feature", "square"),
        (16, {"model_type": "gpt2", "n_positions": 16}, {"grid": [6, 6]}, "shape_mismatch", "`length`"),
        (16, None, {"grid": [2**20, 2**20]}, "limit_exceeded", "pos_embed"),
    ],
)
def test_refusals(rows, config, fields, code, words, tmp_path):
    with refused(code, words):
        resize(save_model(tmp_path / "in", {"pos_embed": torch.ones(rows, 2)}, config), tmp_path / "out", **fields)


def test_several_tables_are_all_named(tmp_path):
    save_tiny("CLIPModel", tmp_path / "in")
    with refused("ambiguous_input", CLIP_TABLE, "text_model.embeddings.position_embedding.weight"):
        resize(tmp_path / "in", tmp_path / "out", grid=[6, 6])


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["bicubic", "nearest"])
def test_a_gpu_agrees_with_the_cpu(method, tmp_path):
    steps = [{"op": "interpolate_positions", "grid": [9, 7], "method": method}]
    source = save_model(tmp_path / "in", timm_tensors(21))
    for device in ("cpu", "cuda"):
        convert({"source": source, "steps": steps, "output": tmp_path / device}, device=device)
    torch.testing.assert_close(read_model(tmp_path / "cuda"), read_model(tmp_path / "cpu"))


def test_llama4s_class_row_stays_last(tmp_path):
    table, name = torch.randn(17, 3), "vision_model.positional_embedding_vlm"
    source = save_model(tmp_path / "in", {name: table}, {"vision_config": {"image_size": 16, "patch_size": 4}})
    resize(source, tmp_path / "out", image_size=24, tensors=name)
    cells = interpolate(table[:16].T.reshape(1, 3, 4, 4), (6, 6), mode="bicubic").reshape(3, 36).T
    torch.testing.assert_close(read_model(tmp_path / "out")[name], torch.cat([cells, table[16:]]))


@torch.no_grad()
def test_internvl_counts_its_merged_patches(tmp_path):
    vision, text = {**VISION, "use_absolute_position_embeddings": True}, {**DECODER, "model_type": "qwen2"}
    config = hf.InternVLConfig(vision_config=vision, text_config=text, image_token_id=49, image_seq_length=4)
    source, out = tmp_path / "in", tmp_path / "out"
    hf.InternVLModel(config).save_pretrained(source)
    write_json(source, "processor_config.json", {"image_seq_length": 4})
    with refused("shape_mismatch", "2x2"):
        resize(source, out, grid=[5, 5])
    resize(source, out, grid=[6, 6])
    model = hf.InternVLModel.from_pretrained(out)
    tokens = read_json(out, "processor_config.json")["image_seq_length"]
    states = model(torch.full((1, tokens), 49), torch.randn(1, 3, 24, 24)).image_hidden_states
    assert states.shape[1] == tokens == model.config.image_seq_length


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"num_image_tokens": 16}, {"num_image_tokens": 36}),  # Janus, DeepSeek-VL
        ({"image_seq_length": 4}, {"image_seq_length": 9}),  # Ovis2
        ({"img_size": 16}, {"img_size": 24}),  # Aya Vision
    ],
)
def test_a_processors_own_count_follows(before, after, tmp_path):
    config = {"vision_config": {"image_size": 16, "patch_size": 4}}
    source = save_model(tmp_path / "in", {CLIP_TABLE: torch.ones(16, 2)}, config)
    write_json(source, "processor_config.json", before)
    resize(source, tmp_path / "out", image_size=24)
    assert read_json(tmp_path / "out", "processor_config.json") == after


def test_a_longest_edge_does_not_hold_images_at_the_old_size(tmp_path):
    source = save_model(tmp_path / "in", {"pos_embed": torch.ones(16, 2)}, {"image_size": 16, "patch_size": 4})
    write_json(source, "preprocessor_config.json", {"size": {"shortest_edge": 16, "longest_edge": 16}})
    resize(source, tmp_path / "out", image_size=24)
    processor = hf.EomtImageProcessorPil(**read_json(tmp_path / "out", "preprocessor_config.json"))
    assert processor(Image.new("RGB", (50, 50))).pixel_values[0].shape == (3, 24, 24)


@torch.no_grad()
def test_cohere2s_processor_counts_the_tokens_of_a_tile(tmp_path):
    vision, text = {**VISION, "model_type": "siglip_vision_model"}, {**DECODER, "model_type": "cohere2"}
    config = hf.Cohere2VisionConfig(vision_config=vision, text_config=text, alignment_intermediate_size=8)
    source, out = tmp_path / "in", tmp_path / "out"
    hf.Cohere2VisionModel(config).save_pretrained(source)
    write_json(source, "preprocessor_config.json", {"size": box(16), "patch_size": 2})
    resize(source, out, image_size=24)
    tokens = read_json(out, "preprocessor_config.json")["patch_size"] ** 2
    model = hf.Cohere2VisionModel.from_pretrained(out)
    states = model.multi_modal_projector(model.vision_tower(torch.randn(1, 3, 24, 24)).last_hidden_state)
    assert states.shape[1:-1].numel() == tokens == 9


@pytest.mark.parametrize(("tokens", "prefix"), [(4, None), (100, None), (100, 101)])
def test_detection_tokens_are_never_taken_for_patches(tokens, prefix, tmp_path):
    config = hf.YolosConfig(
        **VISION | {"image_size": [16, 16]}, num_detection_tokens=tokens, use_mid_position_embeddings=False
    )
    hf.YolosModel(config).save_pretrained(tmp_path / "in")
    with refused("unsupported_feature", "detection_tokens"):
        resize(tmp_path / "in", tmp_path / "out", image_size=24, prefix_rows=prefix)
