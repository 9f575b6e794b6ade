"""Lays a transformers model's weights out as Megatron would, for any parallel sizes, in one process."""

import argparse
import io
import json
from dataclasses import dataclass, field
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

PADDING = 8
NORMS = {"input_layernorm": "input_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
NORMS |= {"self_attn.q_norm": "self_attention.q_layernorm", "self_attn.k_norm": "self_attention.k_layernorm"}


def random_weights(config, seed=0):
    """Under the names that save_pretrained writes."""
    size = SimpleNamespace(**config)
    width, queries, keys = size.hidden_size, size.num_attention_heads * size.head_dim, _key_rows(config)
    layer = {f"{name}.weight": (width,) for name in ("input_layernorm", "post_attention_layernorm")}
    layer["self_attn.o_proj.weight"] = (width, queries)
    for name, rows in {"q": queries, "k": keys, "v": keys}.items():
        layer[f"self_attn.{name}_proj.weight"] = (rows, width)
        layer |= {f"self_attn.{name}_proj.bias": (rows,)} if size.model_type == "qwen2" else {}
    layer |= {f"self_attn.{name}_norm.weight": (size.head_dim,) for name in "qk" if "qwen3" in size.model_type}
    inner = config.get("moe_intermediate_size", size.intermediate_size)
    for expert in range(_experts(config)) or [None]:
        gate, up, down = _mlp_names(config, expert)
        layer |= {gate: (inner, width), up: (inner, width), down: (width, inner)}
    layer |= {_router_name(config): (_experts(config), width)} if _experts(config) else {}
    shapes = {"model.embed_tokens.weight": (size.vocab_size, width), "model.norm.weight": (width,)}
    shapes |= {} if size.tie_word_embeddings else {"lm_head.weight": (size.vocab_size, width)}
    shapes |= {f"model.layers.{at}.{name}": layer[name] for at in range(size.num_hidden_layers) for name in layer}
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def _key_rows(config):
    return config["num_key_value_heads"] * config["head_dim"]


def _experts(config):
    return config.get("num_experts") or config.get("num_local_experts") or 0


def _router_name(config):
    return "block_sparse_moe.gate.weight" if config["model_type"] == "mixtral" else "mlp.gate.weight"


def _mlp_names(config, expert):
    if config["model_type"] == "mixtral":
        return [f"block_sparse_moe.experts.{expert}.{name}.weight" for name in ("w1", "w3", "w2")]
    owner = "mlp" if expert is None else f"mlp.experts.{expert}"
    return [f"{owner}.{name}_proj.weight" for name in ("gate", "up", "down")]


class Whole(NamedTuple):
    """One of Megatron's tensors. Each of its `blocks` is cut along `axis`, if it has one."""

    name: str
    blocks: list
    axis: int | None = None

    def parts(self, rank, ranks):
        """With where each starts on the axis."""
        if self.axis is None:
            return [(0, self.blocks[0])]
        size = self.blocks[0].shape[self.axis] // ranks
        cut = [block.narrow(self.axis, rank * size, size).clone() for block in self.blocks]
        return [((number * ranks + rank) * size, part) for number, part in enumerate(cut)]

    def part(self, rank, ranks):
        return torch.cat([part for _, part in self.parts(rank, ranks)], self.axis or 0)


@dataclass
class Run:
    config: dict
    weights: dict
    tensor: int = 1
    expert: int = 1
    expert_tensor: int = 1
    pipeline: int = 1
    stages: tuple = ()  # the layers in each virtual stage, in the model's order
    fused_norms: bool = True
    experts_as: str = "sequential"  # or transformer_engine, or grouped_gemm
    options: dict | None = field(default_factory=dict)  # None records no `args`
    step: int = 20

    def __post_init__(self):
        self.layers, self.experts = self.config["num_hidden_layers"], _experts(self.config)
        self.stages = self.stages or (self.layers // self.pipeline,) * self.pipeline
        self.ranks = max(self.tensor, self.expert * self.expert_tensor)

    def save_rank_files(self, folder, edit=lambda state, name: None):
        for stage, rank in product(range(self.pipeline), range(self.ranks)):
            name = f"mp_rank_{rank % self.tensor:02}" + f"_{stage:03}" * (self.pipeline > 1)
            name += f"_{rank // self.expert_tensor % self.expert:03}" * (self.expert > 1)
            numbers = range(stage, len(self.stages), self.pipeline)
            keys = ["model"] if len(numbers) == 1 else [f"model{virtual}" for virtual in range(len(numbers))]
            state = self._common(stage * self.ranks + rank)
            state |= {key: self._chunk(number, rank) for key, number in zip(keys, numbers, strict=True)}
            edit(state, name)
            (folder / name).mkdir(parents=True)
            torch.save(state, folder / name / "model_optim_rng.pt")
        return folder

    def _chunk(self, number, rank):
        state = {whole.name: whole.part(rank % self.tensor, self.tensor) for whole in self._ends(number, True)}
        for local, layer in enumerate(self._layers_of(number)):
            own = {whole.name: whole.part(rank % self.tensor, self.tensor) for whole in self._dense(layer)}
            own |= self._expert_parts(layer, rank) | {"self_attention.linear_qkv._extra_state": torch.empty(0).byte()}
            state |= {f"decoder.layers.{local}.{name}": part for name, part in own.items()}
        return state

    def _expert_parts(self, layer, rank):
        experts = [
            [whole.part(rank % self.expert_tensor, self.expert_tensor) for whole in self._mlp(layer, expert)]
            for expert in self._experts_of(rank)
        ]
        if self.experts_as == "grouped_gemm" and experts:
            first, second = (torch.stack([part.T for part in parts]) for parts in zip(*experts, strict=True))
            width = self.config["hidden_size"]
            return {"mlp.experts.weight1": first.view(width, -1), "mlp.experts.weight2": second.view(-1, width)}
        spelling = (
            "local_experts.{0}.linear_fc{1}.weight" if self.experts_as == "sequential" else "linear_fc{1}.weight{0}"
        )
        return {
            "mlp.experts." + spelling.format(local, number): part
            for local, parts in enumerate(experts)
            for number, part in enumerate(parts, 1)
        }

    def save_torch_dist(self, folder, stacked=True):
        """With torch's own writer, which is given each rank's plan in turn."""
        values, plans = {}, []
        for stage, rank in product(range(self.pipeline), range(self.ranks)):
            items = []
            for number in range(stage, len(self.stages), self.pipeline):
                for item, value in self._items(number, rank, stacked):
                    items += [item] if values.setdefault(item.index, value) is value else []
            plans.append(SavePlan(items))
        folder.mkdir(parents=True)
        writer = FileSystemWriter(folder, sync_files=False)
        writer.set_up_storage_writer(True)
        plans, metadata = create_default_global_save_plan(plans, rewrite_index_hints=False)
        metadata.all_local_plans = plans
        planner = SimpleNamespace(resolve_data=lambda item: values[item.index])
        writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)])
        torch.save(self._common(0), folder / "common.pt")
        (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        return folder

    def _items(self, number, rank, stacked):
        for whole in self._ends(number, False):
            yield from _write_items(whole.name, whole, [], rank % self.tensor, self.tensor)
        for layer in self._layers_of(number):
            prefix, axes = ("decoder.layers", [(layer, self.layers)]) if stacked else (f"decoder.layers.{layer}", [])
            for whole in self._dense(layer):
                yield from _write_items(f"{prefix}.{whole.name}", whole, axes, rank % self.tensor, self.tensor)
            for expert in self._experts_of(rank):
                for whole in self._mlp(layer, expert):
                    name = f"{prefix}.mlp.experts.experts.{whole.name.removeprefix('mlp.')}"
                    share = rank % self.expert_tensor, self.expert_tensor
                    yield from _write_items(name, whole, [*axes, (expert, self.experts)], *share)
                    extra = f"{name.removesuffix('weight')}_extra_state/shard_{layer}.{expert}"
                    yield WriteItem(MetadataIndex(extra), WriteItemType.BYTE_IO), io.BytesIO(b"none")

    def _layers_of(self, number):
        return range(sum(self.stages[:number]), sum(self.stages[: number + 1]))

    def _experts_of(self, rank):
        local = self.experts // self.expert
        first = rank // self.expert_tensor % self.expert * local
        return range(first, first + local)

    def _ends(self, number, copies_tied_head):
        embedding = self.weights["model.embed_tokens.weight"]
        if number == 0:
            yield self._table("embedding.word_embeddings.weight", embedding)
        if number == len(self.stages) - 1:
            yield Whole("decoder.final_layernorm.weight", [self.weights["model.norm.weight"]])
            if "score.weight" in self.weights:
                yield Whole("output_layer.weight", [self.weights["score.weight"]])
            elif "lm_head.weight" in self.weights or (copies_tied_head and self.pipeline > 1):
                yield self._table("output_layer.weight", self.weights.get("lm_head.weight", embedding))

    def _table(self, name, table):
        padding = table.new_full((-len(table) % (PADDING * self.tensor), table.shape[1]), 7)
        return Whole(name, [torch.cat([table, padding])], 0)

    def _dense(self, layer):
        def weight(name):
            return self.weights.get(f"model.layers.{layer}.{name}")

        fused = {"input_layernorm": "self_attention.linear_qkv"} if self.fused_norms else {}
        fused |= {"post_attention_layernorm": "mlp.linear_fc1"} if self.fused_norms and not self.experts else {}
        for theirs, ours in NORMS.items():
            if (norm := weight(f"{theirs}.weight")) is not None:
                yield Whole(f"{fused[theirs]}.layer_norm_weight" if theirs in fused else f"{ours}.weight", [norm])
        for kind in ("weight", "bias"):
            if weight(f"self_attn.q_proj.{kind}") is not None:
                groups = self.config["num_key_value_heads"]
                apart = [weight(f"self_attn.{name}_proj.{kind}").unflatten(0, (groups, -1)) for name in "qkv"]
                yield Whole(f"self_attention.linear_qkv.{kind}", [torch.cat(apart, 1).flatten(0, 1)], 0)
        yield Whole("self_attention.linear_proj.weight", [weight("self_attn.o_proj.weight")], 1)
        if self.experts:
            yield Whole("mlp.router.weight", [weight(_router_name(self.config))])
        else:
            yield from self._mlp(layer, None)

    def _mlp(self, layer, expert):
        gate, up, down = (self.weights[f"model.layers.{layer}.{name}"] for name in _mlp_names(self.config, expert))
        return Whole("mlp.linear_fc1.weight", [gate, up], 0), Whole("mlp.linear_fc2.weight", [down], 1)

    def _common(self, rank):
        config, virtual = self.config, len(self.stages) // self.pipeline
        args = argparse.Namespace(
            rank=rank,
            num_layers=self.layers,
            num_attention_heads=config["num_attention_heads"],
            num_query_groups=config["num_key_value_heads"],
            kv_channels=config["head_dim"],
            num_experts=self.experts or None,
            make_vocab_size_divisible_by=PADDING,
            untie_embeddings_and_output_weights=not config["tie_word_embeddings"],
            tensor_model_parallel_size=self.tensor,
            pipeline_model_parallel_size=self.pipeline,
            virtual_pipeline_model_parallel_size=virtual if virtual > 1 else None,
            expert_model_parallel_size=self.expert,
            expert_tensor_parallel_size=self.expert_tensor,
        )
        vars(args).update(self.options or {})
        return {"iteration": self.step, "checkpoint_version": 3.0} | ({} if self.options is None else {"args": args})


def _write_items(name, whole, axes, rank, ranks):
    """`axes` has the index and the size of each axis that Megatron puts in front."""
    shape = list(whole.blocks[0].shape)
    shape[whole.axis or 0] *= len(whole.blocks)
    for start, part in whole.parts(rank, ranks):
        within = [start * (axis == whole.axis) for axis in range(part.ndim)]
        corner, part = torch.Size([index for index, _ in axes] + within), part[(None,) * len(axes)]
        size = torch.Size([count for _, count in axes] + shape)
        data = TensorWriteData(ChunkStorageMetadata(corner, part.shape), TensorProperties(part.dtype), size)
        yield WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data), part
