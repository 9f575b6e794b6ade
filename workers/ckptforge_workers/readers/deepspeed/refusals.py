"""Layouts that are recognized and not read. Each would otherwise give a part of a model."""

from ckptforge.errors import ConversionError
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates

SAVE_WHOLE = "Save the weights from the training run, with save_16bit_model or save_pretrained."
TO_UNIVERSAL = "Run DeepSpeed's ds_to_universal.py on it, and convert the result."


def unsupported(files: TagFiles, feature: str, advice: str = SAVE_WHOLE) -> ConversionError:
    message = f"{files.uri} was saved with {feature}, which is not supported."
    return ConversionError("unsupported_feature", f"{message} {advice}")


def require_known_layout(files: TagFiles, states: ModelStates) -> None:
    root, zero = states.root, states.zero_config
    on_nvme = any(zero[key]["device"].value == "nvme" for key in ("offload_optimizer", "offload_param"))
    if "offloaded_tensors" in files.folder.folder_names or (states.stage == 3 and on_nvme):
        raise unsupported(files, "NVMe offload")
    if root["ds_autoep_layers"].value or root["autoep_layers"].value:
        raise unsupported(files, "AutoEP")
    if zero["mics_shard_size"].value not in (None, -1, 0, states.world) and states.stage == 3:
        raise unsupported(files, "MiCS")
    pipeline = not root["module"]
    tensor_degree = root["checkpoint_parallel_dimensions"]["tp_degree"].value
    if pipeline and (tensor_degree not in (None, 1) or any(part for _, part in files.numbered["layer"])):
        raise unsupported(files, "Megatron tensor parallelism", "Use Megatron's own converter.")
    if pipeline and states.stage == 3:
        raise root["module"].damaged("a state dict")
    if (root["num_experts"].value or files.numbered["expert"]) and (
        states.parts > 1 or pipeline or files.universal or states.stage == 3
    ):
        raise unsupported(files, "MoE layers together with model parallelism, stage 3 or the universal layout")
    for kind in ("model", "rank_model", "rank_optim", "expert"):
        if extra := [name for numbers, name in files.numbered[kind].items() if numbers[-1] >= states.parts]:
            raise not_one_save(f"{files.uri} holds {extra[0]}, but had {states.parts} model-parallel ranks.")
