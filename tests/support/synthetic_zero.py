"""Writes ZeRO checkpoints in DeepSpeed's layout without training, so any number of ranks is quick to make.

    python -m tests.support.synthetic_zero OUT --ranks 64 --tensors 300 --params 1e9

DeepSpeed's own zero_to_fp32 reads them; tests/workers/readers/deepspeed/test_partitions.py holds them to that.
"""

import argparse
import hashlib
import json
import math
import shutil
from pathlib import Path

import torch
from torch.nn.functional import pad

PADDING = 12345.0  # shows in any output that padding leaks into


def layer_shapes(count, params):
    """`count` matrices of slightly different, odd sizes, with about `params` elements in all."""
    side = max(1, math.isqrt(int(params) // count))
    return {f"layers.{index}.weight": (side + index % 3, side | 1) for index in range(count)}


def write_random_zero3(folder, shapes, ranks, *, groups=2, seed=0):
    """A bf16 run's stage 3 checkpoint of any size; one rank's file is in memory at a time.

    Returns each tensor's SHA-256 as float32, to compare with `digest`.
    """
    save = _Save(folder, 3, ranks, _dealt(shapes, groups))
    hashes = {name: hashlib.sha256() for name in shapes}
    random = torch.Generator().manual_seed(seed)
    for rank in range(ranks):
        partitions = []
        for group in save.groups:
            sizes = {name: math.prod(shape) for name, shape in group.items()}
            partitions.append(torch.randn(sum(-(-size // ranks) for size in sizes.values()), generator=random))
            values, offset = partitions[-1].numpy(), 0
            for name, size in sizes.items():
                share = -(-size // ranks)
                hashes[name].update(values[offset : offset + max(0, min(share, size - rank * share))])
                offset += share
        save.rank_file(rank, partitions)
    first = save.model_states(0, {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes})
    for rank in range(1, ranks):
        shutil.copy(first, save.model_states_path(rank))
    return {name: found.hexdigest() for name, found in hashes.items()}


def digest(tensor):
    return hashlib.sha256(tensor.float().contiguous().numpy()).hexdigest()


def write_zero(folder, trained, stage, ranks, *, frozen=None, groups=1, step=1, alignment=1, keep_padding=False):
    """A bf16 run's checkpoint of these float32 tensors and bf16 `frozen` ones. Returns the tag's folder.

    Below stage 3, `alignment` pads each tensor, and `keep_padding` saves a group's padding as BF16_Optimizer does.
    """
    frozen = frozen or {}
    save = _Save(folder, stage, ranks, _dealt({name: item.shape for name, item in trained.items()}, groups), step)
    module = {name: tensor.bfloat16() for name, tensor in trained.items()} | frozen
    extra = {}
    if stage == 3:
        by_group = [torch.cat([_shares(trained[name], ranks) for name in group], 1) for group in save.groups]
        for rank in range(ranks):
            placeholders = {name: torch.empty(0, dtype=torch.bfloat16) for name in module}
            fragments = {name: _shares(tensor, ranks)[rank].clone() for name, tensor in frozen.items()}
            save.model_states(rank, placeholders, frozen, fragments)
    else:
        flats = [torch.cat([_padded(trained[name], alignment) for name in group]) for group in save.groups]
        whole = [_padded(flat, 2 * ranks) for flat in flats]
        by_group = [
            [item[: len(item if keep_padding else flat)][rank * size : (rank + 1) * size] for rank in range(ranks)]
            for flat, item, size in zip(flats, whole, (len(item) // ranks for item in whole), strict=True)
        ]
        if alignment > 1:
            paddings = [[-trained[name].numel() % alignment for name in group] for group in save.groups]
            extra = {"param_alignment_paddings": paddings}
        save.model_states(0, module, *((frozen, frozen) if stage == 2 else (None, None)))
    for rank in range(ranks):
        save.rank_file(rank, [partitions[rank].clone() for partitions in by_group], **extra)
    return save.tag


def _dealt(shapes, groups):
    """Neighbours go to different groups, as when weight decay spares some."""
    names = list(shapes)
    return [{name: torch.Size(shapes[name]) for name in names[at::groups]} for at in range(min(groups, len(names)))]


def _padded(tensor, multiple):
    return pad(tensor.flatten(), (0, -tensor.numel() % multiple), value=PADDING)


def _shares(tensor, ranks):
    return _padded(tensor, ranks).view(ranks, -(-tensor.numel() // ranks))


class _Save:
    def __init__(self, folder, stage, ranks, groups, step=1):
        self.stage, self.ranks, self.groups, self.step = stage, ranks, groups, step
        self.tag = Path(folder, f"global_step{step}")
        self.tag.mkdir(parents=True)
        Path(folder, "latest").write_text(self.tag.name)
        self.run = {"ds_config": {"zero_optimization": {"stage": stage}}, "ds_version": "0.20.3"}

    def model_states_path(self, rank):
        return self.tag / f"{f'zero_pp_rank_{rank}_' if self.stage == 3 else ''}mp_rank_00_model_states.pt"

    def model_states(self, rank, module, frozen=(), fragments=None):
        states = {
            "module": module,
            "buffer_names": [],
            "param_shapes": self.groups,
            "frozen_param_shapes": None if frozen is None else {name: frozen[name].shape for name in frozen},
            "frozen_param_fragments": fragments,
            "shared_params": {},
            "global_steps": self.step,
            "dp_world_size": self.ranks,
            "mp_world_size": 1,
        }
        torch.save(states | self.run, self.model_states_path(rank))
        return self.model_states_path(rank)

    def rank_file(self, rank, partitions, **extra):
        moments = {
            index: {"step": torch.tensor(float(self.step)), "exp_avg": item * 0.1, "exp_avg_sq": item * item}
            for index, item in enumerate(partitions)
        }
        adam = {"state": moments, "param_groups": []}
        if self.stage == 3:
            state = {"partition_count": self.ranks, "optimizer_state_dict": adam, "fp32_flat_groups": partitions}
        else:
            counts = [self.ranks] * len(partitions)
            state = {"partition_count": counts, "base_optimizer_state": adam}
            state["single_partition_of_fp32_groups"] = partitions
        document = {"optimizer_state_dict": {"zero_stage": self.stage, **state, **extra}, **self.run}
        torch.save(document, self.tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a ZeRO-3 checkpoint, and its tensors' hashes in sha256.json.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--params", type=float, default=1e8)
    arguments = parser.parse_args()
    digests = write_random_zero3(arguments.out, layer_shapes(arguments.tensors, arguments.params), arguments.ranks)
    (arguments.out / "sha256.json").write_text(json.dumps(digests, indent=1))
