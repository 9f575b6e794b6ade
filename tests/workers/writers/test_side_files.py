import json

import pytest
import torch

from ckptforge_workers import convert
from tests.support.checks import contents, refused, save_model
from tests.workers.steps.kit import Run

WEIGHTS = {"big": torch.ones(100), "norm": torch.ones(2), "ids": torch.arange(999)}


def model_with(tmp_path, config, files=()):
    source = save_model(tmp_path / "in", WEIGHTS, config)
    for name, content in dict(files).items():
        (source / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return source


def test_the_config_names_the_dtype_that_holds_most_bytes(tmp_path):
    others = {"cache": {"dtype": "int8"}, "quantization_config": {"dtype": "float32"}}
    source = model_with(tmp_path, {"dtype": "float32", "text_config": {"torch_dtype": "float16"}, **others})
    run = Run(source, {"op": "cast", "dtype": "float32", "match": "norm"}, output={"dtype": "bf16"})
    assert run.config == {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}, **others}


def test_a_models_null_dtype_is_filled_in(tmp_path):
    config = {"dtype": None, "text_config": {"model_type": "llama", "torch_dtype": None}, "cache": {"dtype": None}}
    got = Run(model_with(tmp_path, config)).config
    assert (got["dtype"], got["text_config"]["torch_dtype"], got["cache"]["dtype"]) == ("float32", "float32", None)


def test_the_bases_template_file_does_not_hide_the_sources_template(tmp_path):
    base = model_with(tmp_path / "base", {}, {"chat_template.jinja": "old"})
    source = model_with(tmp_path, {}, {"tokenizer_config.json": '{"chat_template": "new"}'})
    convert({"source": {"uri": source, "base": base}, "output": {"uri": tmp_path / "out"}})
    assert "chat_template.jinja" not in contents(tmp_path / "out")


def test_mixed_dtypes_that_nobody_chose_are_pointed_out(tmp_path):
    source = save_model(tmp_path / "in", {"a": torch.ones(2), "b": torch.ones(2).half()})
    assert "mixes float16 and float32" in Run(source).warnings
    assert not Run(source, output={"dtype": "float16"}).warnings


def test_side_files_are_copied_byte_for_byte_and_training_state_is_not(tmp_path):
    wanted = {"config.json": b'{ "dtype":"float32" }', "tokenizer.model": b"\0\xff", "merges.txt": b"", "LICENSE": b"x"}
    wanted |= dict.fromkeys(["MODEL_LICENSE", "LICENSE-APACHE-2.0.txt", "Model License Agreement.pdf"], b"x")
    unwanted = {"trainer_state.json": "{}", "adapter_config.json": "{}", "notes.txt": "x"}
    unwanted |= dict.fromkeys(["license_check.py", "notice_run.log"], "x")
    written = contents(Run(model_with(tmp_path, None, wanted | unwanted)).folder)
    assert written.keys() == {*wanted, "model.safetensors", "ckptforge.json"}
    assert {name: written[name] for name in wanted} == wanted


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_comes_out_as_plain_utf8(tmp_path, encoding):
    source = model_with(tmp_path, {}, {"tokenizer_config.json": '{"eos_token": "é"}'.encode(encoding)})
    assert json.loads((Run(source).folder / "tokenizer_config.json").read_text("utf-8")) == {"eos_token": "é"}


def test_copy_code_takes_what_auto_map_needs_and_no_more(tmp_path):
    code = {
        "modeling.py": "from .layers import (  # the parts\n    A,\n)\nfrom . import rope, masks as m  # helpers\n",
        "layers.py": "from .modeling import B\r\nfrom .kernels import *\r\n",
        "kernels.py": "from . import (\n    first,  # (one)\n    second,\n)\n",
        **dict.fromkeys(["rope.py", "masks.py", "first.py", "second.py", "tok.py"], ""),
    }
    tokenizer = json.dumps({"auto_map": {"AutoTokenizer": ["tok.Slow", None]}})
    config = {"auto_map": {"AutoModel": "modeling.Model", "AutoConfig": "owner/repo--configuration.Config"}}
    source = model_with(
        tmp_path, config, {**code, "train.py": "", "helpers.py": "", "tokenizer_config.json": tokenizer}
    )
    plain = Run(source, output={"copy_code": False})
    assert "modeling.py, tok.py" in plain.warnings
    assert not list(plain.folder.glob("*.py"))
    assert {path.name for path in Run(source).folder.glob("*.py")} == code.keys()


@pytest.mark.parametrize("reference", ["absent.Model", "../outside.Model"])
def test_code_that_is_not_beside_the_weights_is_refused(tmp_path, reference):
    (tmp_path / "outside.py").write_text("")
    with refused("incomplete_checkpoint", "auto_map"):
        Run(model_with(tmp_path, {"auto_map": {"AutoModel": reference}}), output={"copy_code": True})


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "w.pth", "w.bin"])
def test_a_single_file_comes_with_its_manifest_alone(tmp_path, name):
    output = {"uri": tmp_path / "out" / name, "max_shard_size": 10}
    convert({"source": model_with(tmp_path, {}), "output": output})
    written = contents(tmp_path / "out")
    assert written.keys() == {name, f"{name}.ckptforge.json"}
    assert written[name].startswith(b"PK") != name.endswith("safetensors")
