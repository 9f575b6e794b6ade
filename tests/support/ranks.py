"""One process plays each rank in turn. torch shards for real, and has nothing to send while it does."""

import json
import math
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def as_rank(rank, mesh):
    dist.init_process_group("fake", rank=rank, world_size=math.prod(mesh), store=FakeStore())
    try:
        yield init_device_mesh("cpu", tuple(mesh), mesh_dim_names=("outer", "ddp", "fsdp")[-len(mesh) :])
    finally:
        _clear_sharding_prop_cache()  # or the next rank's tensors would be given this one's mesh
        dist.destroy_process_group()


def save_like_verl(role, mesh, state_dict_on, config, step=3):
    """The files of verl's FSDPCheckpointManager. `state_dict_on(device_mesh)` gives the current rank's."""
    world = math.prod(mesh)
    (role / "huggingface").mkdir(parents=True, exist_ok=True)
    (role / "huggingface/config.json").write_text(json.dumps(config))
    (role / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": world}))
    for rank in range(world):
        ending = f"world_size_{world}_rank_{rank}.pt"
        with as_rank(rank, mesh) as device_mesh:
            torch.save(state_dict_on(device_mesh), role / f"model_{ending}")
        torch.save({"lr_scheduler": {"last_epoch": step}, "rng": {}}, role / f"extra_state_{ending}")
    return role
