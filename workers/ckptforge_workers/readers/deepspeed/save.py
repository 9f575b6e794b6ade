"""Reads the files of one saved step as a whole model."""

from collections import Counter

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.readers.deepspeed.assembly import Assembled, assemble, require_module_shapes, rounded
from ckptforge_workers.readers.deepspeed.experts import Experts
from ckptforge_workers.readers.deepspeed.fields import Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles
from ckptforge_workers.readers.deepspeed.fragments import read_frozen
from ckptforge_workers.readers.deepspeed.masters import RankFiles
from ckptforge_workers.readers.deepspeed.model_states import ModelStates, read_tensors
from ckptforge_workers.readers.deepspeed.pipeline import read_layers
from ckptforge_workers.readers.deepspeed.refusals import require_known_layout
from ckptforge_workers.readers.deepspeed.tensor_parallel import join_shards, require_record
from ckptforge_workers.readers.deepspeed.universal import UniversalFiles
from ckptforge_workers.readers.samples import unlike_their_masters
from ckptforge_workers.tensors import dtypes
from ckptforge_workers.tensors.dtypes import DType

_TRAINING_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)


class Save:
    def __init__(self, folder: Folder, source: Source) -> None:
        self._source = source
        self._files = files = TagFiles(folder)
        self._first = first = ModelStates(files.model_states(0), files)
        require_known_layout(files, first)
        self._pipeline = not first.root["module"]
        self._sharded = first.parts > 1 and not self._pipeline
        if self._sharded:
            require_record(files, first)
        self._parts = [first, *(ModelStates(files.model_states(part), files) for part in range(1, first.parts))]
        for states in self._parts:
            states.require_same_save(first)
        self._skipped: list[str] = []
        self._findings: list[Finding] = []
        self._trained_dtype: DType | None = None
        self._experts = Experts(files, first, self._skipped)
        self._optimizer = UniversalFiles(files) if files.universal else RankFiles(files, self._experts)
        # Without ZeRO, nothing records which parameters were trained.
        self._trainable_only = source.trainable_only and any(states.groups for states in self._parts)

    def read(self, folders: tuple[Folder, ...]) -> Checkpoint:
        parts = [self._read_pipeline()] if self._pipeline else list(map(self._read_part, range(len(self._parts))))
        model = parts[0]
        if self._sharded:
            model.tensors = join_shards(self._files, self._first, [part.tensors for part in parts])
        if model.unsaved and not (self._source.base and self._first.trained.keys().isdisjoint(model.unsaved)):
            advice = "Stage 3 saves only what is frozen or in the optimizer; a `base` can give the rest."
            message = f"{self._files.uri} stores no values for {listing(model.unsaved)}."
            raise ConversionError("incomplete_checkpoint", f"{message} {advice}" if self._files.stage3 else message)
        if self._skipped:
            text = f"Left out, not being tensors: {listing(sorted(set(self._skipped)))}."
            self._findings.append(Finding("not_weights", text))
        if self._source.trainable_only and not self._trainable_only:
            text = f"{self._files.uri} does not record which tensors were frozen, so all are kept."
            self._findings.append(Finding("frozen_kept", text))
        origin = Origin(
            self._source,
            "deepspeed",
            self._facts(),
            folders,
            self._trained_dtype,
            frozen_excluded=self._first.marked_excluded or model.excluded or _lacks_adapted_layers(model.tensors),
            unsaved=tuple(model.unsaved),
            findings=tuple(self._findings),
        )
        return Checkpoint(model.tensors, origin)

    def _masters(self, part: int) -> Tensors:
        if self._source.weights == "module" and not self._files.stage3:
            return {}
        return self._optimizer.masters(self._parts[part], part)

    def _read_part(self, part: int) -> Assembled:
        states = self._parts[part]
        module = read_tensors(states.root["module"], self._skipped) | self._experts.tensors
        self._note_dtype(module)
        stored = self._masters(part)
        if self._files.stage3:
            if isinstance(self._optimizer, RankFiles):
                self._optimizer.require_no_later_than(states)
            if self._source.weights == "module":
                used = {name: tensor.dtype for name, tensor in module.items() if tensor.dtype in _TRAINING_DTYPES}
                stored = {name: rounded(item, used.get(name, self._trained_dtype)) for name, item in stored.items()}
            stored |= read_frozen(self._files, states, part, wanted=not self._trainable_only)
        elif not (self._sharded and self._files.universal):
            self._compare(states, module, stored)
        if unnamed := [name for name in stored if name not in module]:
            finding = f"The optimizer trained {listing(unnamed)}, which the module's state dict omits or renames."
            self._findings.append(Finding("optimizer_names", f"{finding} They are kept under the optimizer's names."))
        return assemble([states], module, stored, self._first.aliases, self._trainable_only)

    def _read_pipeline(self) -> Assembled:
        masters: Tensors = {}
        for stage in range(len(self._parts)):
            masters = self._masters(stage) | masters  # stages share only tied modules
        module = read_layers(self._files, self._parts, masters, self._skipped, self._findings)
        self._note_dtype(module)
        self._compare(self._first, module, masters)
        model = assemble(self._parts, module, masters, self._first.aliases, self._trainable_only)
        model.unsaved += sorted(name for states in self._parts for name in states.buffers if name not in module)
        return model

    def _compare(self, states: ModelStates, module: Tensors, masters: Tensors) -> None:
        require_module_shapes(module, masters, self._files.uri)
        if unlike := unlike_their_masters(module, masters, self._files.folder):
            if isinstance(self._optimizer, RankFiles):
                self._optimizer.require_step_of(states)
            finding = f"The master weights differ from the module's in {listing(unlike, 3)}."
            causes = "Either the files are of different saves, or the run changed the module directly, as for an EMA"
            self._findings.append(doubt("masters_differ", f"{finding} {causes}; `weights: module` gives those values."))

    def _note_dtype(self, module: Tensors) -> None:
        parameters = (tensor for name, tensor in module.items() if name not in self._first.buffers)
        used = Counter(tensor.dtype for tensor in parameters if tensor.dtype in _TRAINING_DTYPES)
        self._trained_dtype = max(used, key=used.__getitem__, default=None)

    def _facts(self) -> dict[str, int | str]:
        first = self._first
        facts: dict[str, int | str] = {"stage": first.stage, "ranks": first.world * first.parts, "step": first.step}
        layouts = {
            "universal": self._files.universal,
            "MoE": bool(self._experts.tensors),
            f"pipeline of {first.parts}": self._pipeline,
            f"tensor parallel over {first.parts}": self._sharded,
        }
        if layout := ", ".join(name for name, used in layouts.items() if used):
            facts["layout"] = layout
        if isinstance(release := first.root["ds_version"].value, str):
            facts["release"] = release[:40]
        return facts


def _lacks_adapted_layers(tensors: Tensors) -> bool:
    """Below stage 2, exclusion leaves no mark. But LoRA factors with no layer to adapt are not a model."""
    parents = {name.rpartition(".")[0].removesuffix(".base_layer") for name in tensors if not is_adapter_tensor(name)}
    adapted = {name.partition(".lora_A.")[0] for name in tensors if ".lora_A." in name}
    return bool(adapted) and adapted.isdisjoint(parents)
