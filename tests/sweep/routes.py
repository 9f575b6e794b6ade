"""Ways to convert a model. Each gives a recipe, and what `from_pretrained` must then find."""

import re
import shutil
import tempfile
from copy import deepcopy
from pathlib import Path

import peft
import torch

from ckptforge import ConversionError
from ckptforge_workers import convert
from ckptforge_workers.engine.forward.inputs import Sampler
from tests.support.checks import read_model
from tests.sweep.tiny import build, randomized
from tests.workers.quantization.kit import bnb_weights

MORE_TOKENS = 29
POSITION_TABLE = re.compile("position_embeddings?|wpe|embed_positions")
GRID_TABLE = re.compile(r"(.*)\.(position_embeddings?|pos_embed|positional_embedding\w*)(\.weight)?")


class NoSuchRoute(Exception):
    """The model has nothing for this route to do, or the oracle cannot do it."""


def loaded(cls, folder):
    model, report = cls.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not (faults := {kind: sorted(names)[:3] for kind, names in report.items() if names}), faults
    return model


def equal_to(model):
    wanted = model.state_dict()

    def check(got):
        for name, tensor in got.state_dict().items():
            torch.testing.assert_close(tensor, wanted[name], rtol=1e-4, atol=1e-6, msg=f"{name} differs")

    return check


def lora(model, base, folder):
    try:
        wrapped = peft.get_peft_model(deepcopy(model), peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear"))
        for name, parameter in wrapped.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        wrapped.save_pretrained(folder, save_embedding_layers=False)
        for layer in wrapped.modules():  # PEFT's merge would also change what a weight is tied to, unlike its forward
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.clone())
        merged = wrapped.merge_and_unload()
    except Exception as error:
        raise NoSuchRoute from error
    return {"source": base, "steps": [{"op": "merge_lora", "adapter": folder}]}, equal_to(merged)


def with_base(model, base, folder):
    trained = randomized(deepcopy(model), 1)
    torch.save(trained.state_dict(), folder / "trained.pt")
    return {"source": {"uri": folder / "trained.pt", "base": base}}, equal_to(trained)


def with_config(model, base, folder):
    recipe, check = with_base(model, base, folder)
    shutil.copy(base / "config.json", folder)
    return {"source": recipe["source"]["uri"]}, check


def extends(model, grown):
    """Every old value keeps its place, and the named table has this many more rows."""
    before = model.state_dict()

    def check(got):
        after = got.state_dict()
        for name, more in grown.items():
            assert after[name].numel() == before[name].numel() + more * before[name].shape[-1], f"{name} did not grow"
        for name, old in before.items():
            assert torch.equal(after[name][tuple(map(slice, old.shape))], old), f"{name} differs"

    return check


def vocabulary(model, base, folder):
    try:
        table, size = model.get_input_embeddings(), model.config.get_text_config().vocab_size
        name = next(name for name, tensor in model.state_dict(keep_vars=True).items() if tensor is table.weight)
    except Exception as error:
        raise NoSuchRoute from error
    if not isinstance(table, torch.nn.Embedding) or not 0 <= table.num_embeddings - size <= 8:
        raise NoSuchRoute
    step = {"op": "resize_vocab", "size": size + MORE_TOKENS}
    return {"source": base, "steps": [step]}, extends(model, {name: MORE_TOKENS})


def positions(model, base, folder):
    length = getattr(model.config, "max_position_embeddings", None)
    tables = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and POSITION_TABLE.fullmatch(name.rpartition(".")[2])
        if length and 0 <= module.num_embeddings - length <= 2 and module.weight.requires_grad
    }
    if not tables:
        raise NoSuchRoute
    table, names = next(iter(tables.values())), [f"{name}.weight" for name in tables]
    skips_padding = table.padding_idx is not None and table.num_embeddings == length
    usable = length - (table.padding_idx + 1 if skips_padding and model.config.model_type != "lxmert" else 0)
    step = {"op": "interpolate_positions", "length": 2 * usable, "tensors": names}
    towers = len(names) > 1 or hasattr(model.config, "vision_config")
    recipe = {"source": base, "steps": [step if towers else {**step, "tensors": None}]}
    return recipe, extends(model, dict.fromkeys(names, usable))


@torch.no_grad()
def token_states(model, module):
    """Runs the model at its config's size. Gives those of the module's states that no pixel reaches."""
    inputs, states = Sampler(model).full(), []
    if "input_ids" in inputs:  # the same text at any size
        inputs["input_ids"][inputs["input_ids"] != (getattr(model.config, "image_token_id", None) or -1)] = 5
    with model.get_submodule(module).register_forward_hook(lambda *call: states.append(call[2])):
        for sign in (1, -1):
            model(**inputs | {"pixel_values": sign * inputs["pixel_values"]})
    one, other = (state if torch.is_tensor(state) else state[0] for state in (states[0], states[-1]))
    return one[(one == other).all(-1)]


def image_size(model, base, folder):
    larger = deepcopy(model.config)
    vision = getattr(larger, "vision_config", larger)
    try:
        size, patch = torch.tensor(vision.image_size), torch.tensor(getattr(vision, "patch_size", 1))
        doubled = (size // patch * patch * 2).tolist()
        vision.image_size = doubled
        with torch.device("meta"):
            grown = type(model)(larger).state_dict()
        names = [name for name, old in model.state_dict().items() if grown[name].shape != old.shape]
        table = next(filter(None, map(GRID_TABLE.fullmatch, names)))
        before = token_states(model, table[1])
    except Exception as error:
        raise NoSuchRoute from error

    def check(got):
        assert got.state_dict()[table[0]].shape == grown[table[0]].shape
        torch.testing.assert_close(token_states(got, table[1]), before)

    rows = model.state_dict()[table[0]]
    stored = next(name for name, tensor in read_model(base).items() if torch.equal(tensor, rows))
    return {"source": base, "steps": [{"op": "interpolate_positions", "image_size": doubled, "tensors": stored}]}, check


def near_to(model, error):
    """Each weight, as its loader decodes it."""
    wanted = model.state_dict()

    def check(got):
        found = got.state_dict() | bnb_weights(got)
        for name, want in wanted.items():
            value, scale = found[name].float(), found.get(f"{name}_scale")
            if found[name].dtype == torch.float8_e4m3fn:
                value = value * scale
            assert value.shape == want.shape, f"{name} has another shape"
            assert torch.equal(value, want.float()) or value.dist(want) < error * want.norm(), f"{name} differs"

    return check


def quantized(scheme, error):
    def route(model, base, folder):
        if not any(isinstance(module, torch.nn.Linear) for module in model.base_model.modules()):
            raise NoSuchRoute
        return {"source": base, "steps": [{"op": "quantize", "scheme": scheme}]}, near_to(model, error)

    return route


ROUTES = {route.__name__: route for route in (lora, with_base, with_config, vocabulary, positions, image_size)}
ROUTES |= {"nf4": quantized("nf4", 0.15), "fp8_dynamic": quantized("fp8_dynamic", 0.05)}


def outcomes(model_type):
    """For each route that applies: right, refused or wrong, and why. None does if transformers cannot reload it."""
    with tempfile.TemporaryDirectory() as scratch:
        base, model = Path(scratch, "base"), build(model_type)
        try:
            model.save_pretrained(base)
            equal_to(model)(model := loaded(type(model), base))
        except Exception:
            return {}
        found = {name: _outcome(route, model, base, Path(scratch, name)) for name, route in ROUTES.items()}
        return {name: outcome for name, outcome in found.items() if outcome}


def _outcome(route, model, base, folder):
    folder.mkdir()
    output = folder.with_suffix(".out")
    try:
        recipe, check = route(model, base, folder)
    except NoSuchRoute:
        return None
    try:
        convert({**recipe, "output": output}, device="cpu")
    except ConversionError as error:
        return ("wrong" if error.code == "internal_error" else "refused"), f"{error.code}: {error.message}"
    try:
        check(loaded(type(model), output))
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "right", ""
