"""What one model-states file says about the run and its tensors."""

from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.deepspeed.fields import Field, Shapes, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.state_dicts import bind_tensors
from ckptforge_workers.readers.torch_save.pickles import Stub
from ckptforge_workers.readers.torch_save.torch_file import TorchFile


class ModelStates:
    def __init__(self, file: File, files: TagFiles) -> None:
        self.file = file
        self.root = root = Field.root(TorchFile(file))
        self.world = root["dp_world_size"].count(1)
        self.parts = root["mp_world_size"].count(1)  # pipeline stages, or tensor-parallel ranks
        self.step = root["global_steps"].count()
        self.has_config = isinstance(root["ds_config"].value, dict)  # older releases may save only the config's path
        self.zero_config = root["ds_config"]["zero_optimization"]
        if isinstance(root["param_shapes"].value, dict):
            raise self.too_old()
        self.groups: list[Shapes] = [group.shapes() for group in root["param_shapes"].elements()]
        self.trained: Shapes = {name: shape for group in self.groups for name, shape in group.items()}
        if len(self.trained) < sum(map(len, self.groups)):
            raise root["param_shapes"].damaged("free of repeated names")
        self.frozen = root["frozen_param_shapes"].shapes()
        self.buffers = {name.text() for name in root["buffer_names"].elements()}
        self.aliases = self._aliases(root["shared_params"])
        self.stage = 3 if files.stage3 else self._stage_below_3(files)
        # An empty dict says that nothing was frozen, and old releases have no such key.
        self.marked_excluded = self.stage >= 2 and root.value.get("frozen_param_shapes", {}) is None

    @staticmethod
    def _aliases(shared: Field) -> dict[str, str]:
        if not isinstance(shared.value, list):
            return {alias: stored.text() for alias, stored in shared.named().items()}
        pairs = [[name.text() for name in pair.elements()] for pair in shared.elements()]
        if any(len(pair) != 2 for pair in pairs):
            raise shared.damaged("pairs of names")
        return {pair[0]: pair[1] for pair in pairs}

    def _stage_below_3(self, files: TagFiles) -> int:
        stage = self.zero_config["stage"].value if self.has_config else self._stage_without_config(files)
        if stage in (3, "3"):
            raise not_one_save(f"{self.file.uri} is from stage 3, but is not named after a rank.")
        return int(stage) if stage in (0, 1, 2, "0", "1", "2") else int(bool(self.groups))

    def _stage_without_config(self, files: TagFiles) -> object:
        if self.root["frozen_param_shapes"]:
            return 2
        name = next(iter(files.numbered["rank_optim"].values()), None)
        stage = Field.root(TorchFile(files.open(name)))["optimizer_state_dict"]["zero_stage"].value if name else None
        return next(iter(stage.args), None) if isinstance(stage, Stub) else stage

    def too_old(self) -> ConversionError:
        message = f"{self.file.uri} has no list of its parameters' shapes, as in the earliest releases of DeepSpeed."
        return ConversionError("unsupported_feature", f"{message} Use the zero_to_fp32.py that was saved with it.")

    def require_same_save(self, first: "ModelStates") -> None:
        if self.step != first.step:
            raise different_steps(self.file, self.step, first.file, first.step)
        if (self.world, self.parts, self.stage) != (first.world, first.parts, first.stage):
            raise not_one_save(f"{self.file.uri} and {first.file.name} differ in their stage or number of ranks.")


def different_steps(file: File, step: float, first: File, first_step: float) -> ConversionError:
    return not_one_save(f"{file.uri} is from step {step:.0f}, but {first.name} is from step {first_step:.0f}.")


def read_tensors(state_dict: Field, skipped: list[str]) -> Tensors:
    """A module's tensors. The names of its other entries are added to `skipped`."""
    if not state_dict:
        raise state_dict.damaged("a state dict")
    for name, entry in state_dict.named().items():
        if isinstance(entry.value, dict) and entry.value and not name.endswith("_extra_state"):
            message = f"{state_dict.saved.file.uri} nests its tensors under {name!r}, as Megatron does."
            raise ConversionError("unsupported_feature", f"{message} Use the training framework's own converter.")
    tensors, others = bind_tensors(state_dict.saved, state_dict.value)
    skipped += others
    return tensors
