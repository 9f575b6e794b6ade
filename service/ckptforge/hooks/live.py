"""What the running model knows and its checkpoint leaves out. Its libraries are the run's own, and not imported."""

import json
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ckptforge.client.inputs import code_files, side_files
from ckptforge.errors import ConversionError
from ckptforge.hooks.faults import log
from ckptforge.hooks.origins import find_base, small_files_folder
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES, CONFIG, TOKENIZER_FILE, TRAINABLES

Files = dict[str, bytes]
TRAINABLES_FILE = f"{TRAINABLES}.safetensors"
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_IN_ADAPTER = re.compile(r"(?<![^.])(lora_|modules_to_save|original_module|trainable_tokens_)")
_PROCESSOR = re.compile(r"(processor|feature_extractor)_config\.json")
_SPEAKERS = re.compile(r"spk_dict\.pt")


class LiveModel:
    """A transformers model, with or without PEFT, that is being trained."""

    def __init__(self, model: Any, tokenizer: Any, *, is_nested: bool, has_given_base: bool) -> None:
        self._model, self._tokenizer, self._has_given_base = model, tokenizer, has_given_base
        self._network = model.get_base_model() if hasattr(type(model), "get_base_model") else model
        self._adapters = getattr(model, "peft_config", {})
        self.is_nested = is_nested  # in a larger module, whose checkpoint has the frozen weights too
        is_lora = any(adapter.peft_type == "LORA" for adapter in self._adapters.values())
        modules = self._network.named_modules() if is_lora else ()
        self._own_modules = [(path, module) for path, module in modules if not _IN_ADAPTER.search(path)]
        self._trained: set[str] = set()
        self._base = ""
        self._outside_adapter()

    @classmethod
    def within(cls, module: Any, prefix: str, tokenizer: Any, *, has_given_base: bool) -> "LiveModel | None":
        """The model whose tensors' names in `module` start with `prefix`, if there is one."""
        wanted = _WRAPPER.sub("", prefix)
        for path, inner in module.named_modules():
            is_model = hasattr(type(inner), "save_pretrained") and hasattr(getattr(inner, "config", 0), "to_diff_dict")
            if is_model and _WRAPPER.sub("", f"{path}." if path else "") == wanted:
                return cls(inner, tokenizer, is_nested=bool(wanted), has_given_base=has_given_base)
        return None

    @property
    def has_adapter(self) -> bool:
        return bool(self._adapters)

    @property
    def adapter_name(self) -> str:
        """The one in use. A model may hold others, such as a frozen reference."""
        layers = (module for module in self._network.modules() if hasattr(type(module), "merged"))
        active: list[str] = next((layer.active_adapters for layer in layers), list(self._adapters))
        if len(active) != 1:
            message = f"The adapters {listing(active)} are active together, and a hook publishes one."
            raise ConversionError("unsupported_feature", f"{message} Merge them with a recipe of your own.")
        return active[0]

    @property
    def quantization(self) -> dict[str, Any]:
        """The config's `quantization_config`, if it has one."""
        return json.loads(self._model.config.to_json_string()).get("quantization_config") or {}

    @property
    def was_quantized_on_loading(self) -> bool:
        return not getattr(getattr(self._network, "hf_quantizer", None), "pre_quantized", True)

    def layers(self) -> dict[str, Any]:
        """The modules that have a weight, by their names without an adapter. Its wrappers come first, and give way."""
        modules = ((path, module) for path, module in self._own_modules if hasattr(module, "weight"))
        return {_as_stored(f"{path}.")[:-1]: module for path, module in modules}

    @property
    def base(self) -> str:
        """Where the workers find the weights that the adapter was put on. Unlike a commit, a folder may change."""
        if self._base.startswith("hf://"):
            return self._base
        adapter = self._adapters[self.adapter_name]
        start = getattr(adapter, "init_lora_weights", True)
        changes_its_layers = isinstance(start, str) and start != "gaussian"  # as PiSSA does, and the merge knows
        frozen = {
            _as_stored(name): tensor
            for name, tensor in self._network.named_parameters()
            if name not in self._trained and not (changes_its_layers and ".base_layer." in name)
            if not hasattr(tensor, "quant_state")  # 4-bit codes may pose as floats
            if tensor.is_floating_point() and not (tensor.requires_grad or tensor.is_meta or _is_spread(tensor))
        }
        self._base = find_base(self._base or self._network.name_or_path or "", adapter.revision, frozen)
        return self._base

    def _outside_adapter(self) -> dict[str, Any]:
        """What has been trainable at the start or at any save. Batch norms learn their statistics even if frozen."""
        found: dict[int, tuple[str, Any]] = {}  # a tied tensor goes by its first name
        for path, module in self._own_modules:
            for name, tensor in module.named_parameters(path, recurse=False):
                if tensor.requires_grad or name in self._trained:
                    found.setdefault(id(tensor), (name, tensor))
            if vars(module).get("track_running_stats"):
                found |= {id(tensor): (name, tensor) for name, tensor in module.named_buffers(path, recurse=False)}
        self._trained.update(name for name, _ in found.values())
        return {_as_stored(name): tensor for name, tensor in found.values()}

    def save_trainables(self, folder: Path, *, writes: bool) -> None:
        """PEFT saves only its adapter. Every rank calls this, since the tensors may be spread over them."""
        from safetensors.torch import save_file

        tensors = {name: _whole(name, tensor, keep=writes) for name, tensor in self._outside_adapter().items()}
        if writes and self.has_adapter:
            (folder / TRAINABLES_FILE).unlink(missing_ok=True)  # an earlier save of this step may be held by a link
        if writes and tensors:
            save_file(tensors, folder / TRAINABLES_FILE, metadata={"format": "pt"})

    def require_adapter_is_all(self, folder: Path) -> None:
        """For an output that is only the adapter. PEFT may keep biases in it, and a resized embedding."""
        from safetensors import safe_open

        saved: list[str] = []
        for file in folder.glob(ADAPTER_FILES[0]):
            with safe_open(file, "numpy") as opened:
                saved = [_as_stored(name).removeprefix("base_model.model.") for name in opened.keys()]  # noqa: SIM118
        has_biases = getattr(self._adapters[self.adapter_name], "bias", "none") != "none"
        outside = (name for name in self._outside_adapter() if name not in saved)
        if lost := [name for name in outside if not (has_biases and name.endswith("bias"))]:
            message = f"An adapter has no place for {listing(lost, 3)}, which the run trains."
            raise ConversionError("unsupported_feature", f"{message} Use `modules_to_save`, or leave `format` out.")

    def files(self, folder: Path, present: Collection[str], *, is_own_folder: bool) -> Files:
        """What to put beside the checkpoint. `present` is what `folder` has, which may be from before this run."""
        if is_own_folder and TRAINABLES_FILE not in present and (lost := self._outside_adapter()):
            raise ConversionError("incomplete_checkpoint", f"{min(lost)} was trained, and is not in {folder}.")
        files = {} if is_own_folder and CONFIG in present and not self.has_adapter else self._configs()
        if self.has_adapter:
            files |= self._adapter_files(folder if is_own_folder else None)
        if self._tokenizer is not None and not (is_own_folder and any(map(TOKENIZER_FILE.search, present))):
            files |= self._tokenizer_files
        return files | self._from_origin([*present, *files], files.get(CONFIG) or (folder / CONFIG).read_bytes())

    def _from_origin(self, present: Collection[str], config: bytes) -> Files:
        """What is still lacking, from where the model was loaded."""
        lacking = [kind for kind in (TOKENIZER_FILE, _PROCESSOR, _SPEAKERS) if not any(map(kind.search, present))]
        comes_from_base = self.has_adapter and not self.is_nested
        may_download = TOKENIZER_FILE in lacking and not comes_from_base
        origin = small_files_folder(self._network.name_or_path or "", may_download=may_download)
        if origin is None:
            return {}
        found = {path.relative_to(origin).as_posix(): path for path in side_files(origin)}
        then = _vocabulary(found[CONFIG].read_bytes()) if CONFIG in found else None
        if TOKENIZER_FILE in lacking and then not in (None, _vocabulary(config)):  # tokens may have been added
            log.warning("ckptforge: the vocabulary was resized, so give the hook its `tokenizer`.")
            lacking.remove(TOKENIZER_FILE)
        if comes_from_base:
            return {}
        files = {name: path.read_bytes() for name, path in found.items() if any(kind.search(name) for kind in lacking)}
        code = code_files([config, *(text for name, text in files.items() if name.endswith(CONFIG))], origin)
        return {name: content for name, content in (files | code).items() if name not in present}

    def _configs(self) -> Files:
        config = json.loads(self._model.config.to_json_string())
        config["architectures"] = [type(self._network).__name__.removeprefix("FSDP")]
        if self.has_adapter and not self.is_nested:  # it is merged into the base as that is stored
            config.pop("quantization_config", None)
        files = {CONFIG: _json(config)}
        if self._network.can_generate():
            files["generation_config.json"] = self._model.generation_config.to_json_string().encode()
        return files

    def _adapter_files(self, saved_in: Path | None) -> Files:
        """PEFT saves an adapter with a name of its own in a folder of that name, where no job would look."""
        files: Files = {}
        if saved_in and (inner := saved_in / self.adapter_name).is_dir():
            files = {path.name: path.read_bytes() for path in inner.glob("adapter_*")}
        elif saved_in:
            files = {path.name: path.read_bytes() for path in saved_in.glob(ADAPTER_CONFIG)}
        config = json.loads((files or _saved_by(self._adapters[self.adapter_name]))[ADAPTER_CONFIG])
        if not (self.is_nested or self._has_given_base or self._base.startswith("/")):
            with suppress(ConversionError):  # which is reported where the base is needed
                if (base := self.base).startswith("hf://"):
                    config["base_model_name_or_path"], _, config["revision"] = base[5:].partition("@")
        return files | {ADAPTER_CONFIG: _json(config)}

    @cached_property
    def _tokenizer_files(self) -> Files:
        return _saved_by(self._tokenizer)


def _as_stored(name: str) -> str:
    return _WRAPPER.sub("", name).replace(".base_layer.", ".")


def _is_spread(tensor: Any) -> bool:
    return any(hasattr(tensor, mark) for mark in ("ds_id", "full_tensor", "_fsdp_flattened"))


def _whole(name: str, tensor: Any, *, keep: bool) -> Any:
    """One at a time, so that only the rank that keeps them needs room for all, and not on its GPU."""

    def copy(values: Any) -> Any:
        return values.detach().to("cpu", copy=True).contiguous() if keep else None

    if hasattr(tensor, "ds_id"):
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return copy(tensor)
    if hasattr(tensor, "full_tensor"):
        return copy(tensor.full_tensor())
    if _is_spread(tensor) or "_flat_param" in name:
        message = f"{name} is trained beside the adapter, and FSDP 1 has flattened it."
        raise ConversionError("unsupported_feature", f"{message} Put its module in `modules_to_save`, or use FSDP 2.")
    return copy(tensor)


def _vocabulary(text: bytes) -> int | None:
    config = json.loads(text)
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def _saved_by(saver: Any) -> Files:
    with TemporaryDirectory() as name:
        saver.save_pretrained(name)
        return {path.relative_to(name).as_posix(): path.read_bytes() for path in side_files(Path(name))}


def _json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"
