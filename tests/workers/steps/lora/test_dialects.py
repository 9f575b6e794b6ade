import json

import loralib
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ckptforge_workers import convert, load
from tests.support.checks import read_model, refused, save_model
from tests.workers.steps.lora.models import FIXTURES, jitter

KOHYA, TRAINER = FIXTURES / "kohya", FIXTURES / "trainer-zero3"
SIZE = {"r": 4, "lora_alpha": 6}


def merged(folder, source, **step):
    convert({"source": source, "steps": [{"op": "merge_lora", **step}], "output": folder / "merged"})
    return read_model(folder / "merged")


@pytest.mark.parametrize("as_adapter", [False, True])
def test_trainer_checkpoint_of_zero3(tmp_path, as_adapter):
    if as_adapter:
        got = merged(tmp_path, TRAINER / "base", adapter=TRAINER / "checkpoint")
    else:
        got = merged(tmp_path, {"uri": TRAINER / "checkpoint", "base": TRAINER / "base"})
    torch.testing.assert_close(got, load_file(TRAINER / "merged-by-peft.safetensors"))


def test_one_of_several_adapters_in_a_state_dict(run):
    config = type(run.wrapped.peft_config["default"])(target_modules=["up_proj"], modules_to_save=["lm_head"], **SIZE)
    run.wrapped.add_adapter("style", config)
    jitter(parameter for name, parameter in run.wrapped.named_parameters() if ".style." in name)
    source = run.save_state_dict()
    config.save_pretrained(source / "style")
    with refused("ambiguous_input", "default, style"):
        run.convert({"op": "merge_lora"}, source=source)
    with refused("tensor_not_found", "'stile'"):
        run.convert({"op": "merge_lora", "adapter_name": "stile"}, source=source)
    for name in ("default", "style"):
        run.wrapped.set_adapter(name)
        run.check({"op": "merge_lora", "adapter_name": name}, source=source)


def plain(model):
    return {
        name.replace(".conv.", "."): item.clone() for name, item in model.state_dict().items() if "lora_" not in name
    }


@pytest.mark.parametrize("apart", [False, True])
def test_loralib(tmp_path, apart):
    model = nn.ModuleDict(
        {
            "tokens": loralib.Embedding(96, 32, **SIZE),
            "square": loralib.Linear(32, 32, **SIZE),
            "turned": loralib.Linear(32, 48, fan_in_fan_out=True, **SIZE),
            "image": loralib.Conv2d(12, 16, 3, **SIZE),
            "qkv": loralib.MergedLinear(32, 96, enable_lora=[True] * 3, **SIZE),
        }
    )
    jitter(model.parameters())
    torch.save(loralib.lora_state_dict(model) if apart else model.state_dict(), tmp_path / "saved.pt")
    if apart:
        got = merged(tmp_path, save_model(tmp_path / "base", plain(model)), adapter=tmp_path / "saved.pt", alpha=6)
    else:
        got = merged(tmp_path, tmp_path / "saved.pt", alpha=6)
    torch.testing.assert_close(got, plain(model.eval()))


def test_loralib_weights_that_eval_has_merged_are_not_merged_again(tmp_path):
    model = nn.Sequential(loralib.Linear(64, 64, **SIZE), loralib.Linear(64, 48, **SIZE))
    for layer in model:
        nn.init.normal_(layer.lora_B, std=0.05)
    torch.save(model.eval().state_dict(), tmp_path / "saved.pt")
    with refused("already_merged", "eval()", "merged_twice"):
        merged(tmp_path, tmp_path / "saved.pt", alpha=6)


@pytest.mark.parametrize("enabled", [[True, False, True], [False, True, False]])
@pytest.mark.parametrize("turned", [False, True])
def test_loralib_slices(tmp_path, enabled, turned):
    model = nn.ModuleDict({"qkv": loralib.MergedLinear(32, 96, enable_lora=enabled, fan_in_fan_out=turned, **SIZE)})
    jitter(model.parameters())
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with refused("ambiguous_input", "enable_lora"):
        merged(tmp_path, tmp_path / "model.pt", alpha=6)
    (tmp_path / "lora.json").write_text(json.dumps({**SIZE, "enable_lora": enabled}))
    got = merged(tmp_path, tmp_path / "model.pt", adapter_config=tmp_path / "lora.json")
    torch.testing.assert_close(got, plain(model.eval()))


@pytest.mark.parametrize("root", ["text_model.", ""])
def test_kohya(root):
    steps = [{"op": "merge_lora", "adapter": KOHYA / "adapter.safetensors"}]
    renaming = [{"op": "rename", "match": r"^text_model\.", "to": root}]
    want = load(KOHYA / "merged-by-lycoris.safetensors", renaming)
    torch.testing.assert_close(load(KOHYA / "base", renaming + steps), want)


@pytest.mark.parametrize(
    ("names", "code", "words"),
    [
        (["lora_te_x.dora_scale"], "unsupported_feature", "dora_scale"),
        (["lora_unet_x.lora_down.weight", "lora_unet_x.lora_up.weight"], "tensor_not_found", "several models"),
    ],
)
def test_kohya_tensors_with_no_use(tmp_path, names, code, words):
    tensors = load_file(KOHYA / "adapter.safetensors") | {name: torch.ones(2, 2) for name in names}
    save_file(tensors, tmp_path / "adapter.safetensors")
    with refused(code, words):
        merged(tmp_path, KOHYA / "base", adapter=tmp_path / "adapter.safetensors")


def test_candle(tmp_path):
    base = {"first.weight": torch.randn(6, 6), "wte.weight": torch.randn(6, 6)}
    shapes = {".a0.weight": (2, 6), ".b0.weight": (6, 2), "inner.a0.weight": (2, 6), "inner.b0.weight": (6, 2)}
    factors = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file(factors, tmp_path / "adapter.safetensors")
    source, step = save_model(tmp_path / "base", base), {"adapter": tmp_path / "adapter.safetensors", "alpha": 6}
    with refused("ambiguous_input", "inner.0", "targets"):
        merged(tmp_path, source, **step, targets={0: "first.weight"})
    with refused("tensor_not_found", "targets"):
        merged(tmp_path, source, **step, targets={7: "first.weight"})
    with refused("ambiguous_input", "both for first.weight"):
        merged(tmp_path, source, **step, targets={0: "first.weight", "inner.0": "first"})
    want = {
        "first.weight": base["first.weight"] + 3 * factors[".b0.weight"] @ factors[".a0.weight"],
        "wte.weight": base["wte.weight"] + 3 * (factors["inner.b0.weight"] @ factors["inner.a0.weight"]).T,
    }
    torch.testing.assert_close(merged(tmp_path, source, **step, targets={0: "first", "inner.0": "wte.weight"}), want)


def test_the_factors_of_two_models_in_one_state_dict(run):
    factors = {name: item for name, item in run.wrapped.state_dict().items() if "lora_" in name}
    both = {f"{model}.{name}": item.clone() for model in ("student", "teacher") for name, item in factors.items()}
    torch.save(both, run.folder / "both.pt")
    with refused("ambiguous_input", "two wrapped models"):
        run.convert(run.step(adapter=run.folder / "both.pt", alpha=12))
    with refused("ambiguous_input", "two wrapped models"):
        convert({"source": run.folder / "both.pt", "output": {"uri": run.output, "format": "peft", "alpha": 12}})


def test_one_model_under_two_attributes_in_a_state_dict(run):
    state = run.wrapped.state_dict()
    torch.save({f"{alias}.{name}": state[name] for alias in ("model", "net") for name in state}, run.folder / "both.pt")
    run.check(run.step(adapter=run.folder / "both.pt", alpha=12))


def test_a_name_that_none_of_a_folders_adapters_has(run):
    run.wrapped.add_adapter("style", run.wrapped.peft_config["default"])
    run.wrapped.save_pretrained(run.adapter)
    with refused("tensor_not_found", "'stile'", "default, style"):
        run.convert(run.step(adapter_name="stile"))
    run.check(run.step(adapter_name="default"))


@pytest.mark.parametrize("step", [{}, {"alpha": 1}])
def test_peft_names_with_an_alpha_for_each_layer(tmp_path, step):
    """As files for ComfyUI have them: kohya's factors and alphas, under PEFT's names."""
    base = read_model(KOHYA / "base")
    modules = {f"lora_te_{name.removesuffix('.weight').replace('.', '_')}": name for name in base}
    endings = {"lora_down.weight": "lora_A.weight", "lora_up.weight": "lora_B.weight", "alpha": "alpha"}
    keys = {tuple(name.split(".", 1)): item for name, item in load_file(KOHYA / "adapter.safetensors").items()}
    tensors = {modules[flat].removesuffix("weight") + endings[ending]: item for (flat, ending), item in keys.items()}
    save_file(tensors, tmp_path / "adapter.safetensors")
    got = load(KOHYA / "base", [{"op": "merge_lora", "adapter": tmp_path / "adapter.safetensors", **step}])
    torch.testing.assert_close(got, load_file(KOHYA / "merged-by-lycoris.safetensors"))
