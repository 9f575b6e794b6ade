"""From the names and layout of Meta and torchtitan to those of transformers."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import doubt
from ckptforge_workers.naming import without_training_wrappers
from ckptforge_workers.readers.decoders import Decoder, in_rotary_halves, split_qkv
from ckptforge_workers.readers.translation import require_fitting, with_findings
from ckptforge_workers.tensors import LazyTensor, window

EMBEDDING = "tok_embeddings.weight"
# By model_type: whether its queries and keys keep each rotary pair adjacent.
_HAS_ADJACENT_PAIRS = {"llama": True, "mistral": True, "qwen3": False, "qwen3_moe": False}
_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",
}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.{norm}": f"self_attn.{norm}" for norm in ("q_norm", "k_norm")},
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **dict.fromkeys(("moe.router.gate", "feed_forward.router.gate"), "mlp.gate"),
}
_PROJECTIONS = {"w1": ["gate_proj"], "w2": ["down_proj"], "w3": ["up_proj"], "w13": ["gate_proj", "up_proj"]}
_LAYER = re.compile(r"layers\.(?P<number>[0-9]{1,6})\.(?P<module>.+?)(\.(?P<kind>weight|bias))?")
_APART = re.compile(r"^attention\.qkv_linear\.(?=w[qkv]$)")
_DENSE = re.compile(r"feed_forward\.(w1|w2|w3|w13)")
_EXPERTS = re.compile(r"(?:moe|feed_forward)\.(?:routed_)?experts\.(?:inner_experts\.)?(w1|w2|w3|w13)(?:_E[DF]{2})?")
_NOT_WEIGHTS = re.compile(r"(.*\.)?(rope\.freqs|freqs_cis|rope_cache|tokens_per_expert(_E)?)")
_ROUTING_BIAS = re.compile(r".*\.expert_bias(_E)?")
Named = Iterator[tuple[str, LazyTensor]]


def has_meta_names(names: Collection[object]) -> bool:
    plain = {without_training_wrappers(name) for name in names if isinstance(name, str)}
    return {EMBEDDING, "layers.0.attention_norm.weight"} <= plain


def decoder_for(checkpoint: Checkpoint) -> Decoder:
    where, model_type = checkpoint.origin.source.uri, str(checkpoint.config.get("model_type"))[:100]
    if model_type not in _HAS_ADJACENT_PAIRS:
        message = f"The config for {where} is of a {model_type}. From the layout of Meta and torchtitan, ckptforge"
        advice = "Use the framework's own converter."
        raise ConversionError("unsupported_feature", f"{message} converts {listing(_HAS_ADJACENT_PAIRS)}. {advice}")
    return Decoder(checkpoint.config, where)


def as_transformers(checkpoint: Checkpoint) -> Checkpoint:
    layout = _Layout(checkpoint)
    stored = {without_training_wrappers(name): tensor for name, tensor in checkpoint.tensors.items()}
    biases = [name for name in stored if _ROUTING_BIAS.fullmatch(name)]
    weights = {name: item for name, item in stored.items() if name not in biases and not _NOT_WEIGHTS.fullmatch(name)}
    pieces = {name: list(layout.pieces(name, tensor)) for name, tensor in weights.items()}
    if unknown := [name for name in weights if not pieces[name]]:
        message = f"{layout.where} holds {listing(unknown, 4)}, for which no layout in transformers is known."
        raise ConversionError("unsupported_feature", f"{message} Use the framework's own converter.")
    result = replace(checkpoint.with_tensors(piece for each in pieces.values() for piece in each), as_saved=True)
    require_fitting(result, layout.where)
    if steering := [name for name in biases if stored[name].numbers(0, stored[name].numel).any()]:
        message = f"The run chose experts with the help of {listing(steering, 2)}, which transformers' model lacks."
        return with_findings(result, doubt("unused_tensors", f"{message} It would route some tokens otherwise."))
    return result


class _Layout:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.where = checkpoint.origin.source.uri
        self._decoder = decoder_for(checkpoint)
        self._has_adjacent_pairs = _HAS_ADJACENT_PAIRS[checkpoint.config["model_type"]]

    def pieces(self, name: str, tensor: LazyTensor) -> Named:
        """Nothing for a tensor that is not understood."""
        if tensor.dtype.itemsize < 2 or not tensor.is_float:
            message = f"{name} in {self.where} is quantized. Convert the checkpoint that it was made from."
            raise ConversionError("unsupported_feature", message)
        if name in _OUTSIDE_LAYERS:
            yield _OUTSIDE_LAYERS[name], tensor
        elif found := _LAYER.fullmatch(name):
            module = _APART.sub("attention.", found["module"])
            for inner, piece in self._in_a_layer(module, tensor, name):
                yield f"model.layers.{found['number']}.{inner}.{found['kind'] or 'weight'}", piece

    def _in_a_layer(self, module: str, tensor: LazyTensor, name: str) -> Named:
        decoder = self._decoder
        if module == "attention.qkv_linear.wqkv":  # a bare wqkv is other trainers', in an order of their own
            self._require_heads(tensor, decoder.heads + 2 * decoder.groups, name)
            for letter, piece in zip("qkv", split_qkv(tensor, decoder), strict=True):
                yield from self._in_a_layer(f"attention.w{letter}", piece, name)
        elif module in ("attention.wq", "attention.wk"):
            self._require_heads(tensor, decoder.heads if module == "attention.wq" else decoder.groups, name)
            yield (
                _IN_A_LAYER[module],
                in_rotary_halves(tensor, decoder.head_size) if self._has_adjacent_pairs else tensor,
            )
        elif module in _IN_A_LAYER:
            yield _IN_A_LAYER[module], tensor
        elif dense := _DENSE.fullmatch(module):
            yield from self._projections("mlp", dense[1], tensor, name)
        elif (experts := _EXPERTS.fullmatch(module)) and tensor.ndim > 2:
            for number, expert in enumerate(_unstacked(tensor)):
                yield from self._projections(f"mlp.experts.{number}", experts[1], expert, name)

    def _projections(self, block: str, kind: str, tensor: LazyTensor, name: str) -> Named:
        layers = _PROJECTIONS[kind]
        if len(layers) > 1 and tensor.shape[:1] != (2,):
            message = f"{name} in {self.where} does not stack the gate and up projections as [2, rows, columns]."
            raise ConversionError("unsupported_feature", f"{message} Use the framework's own converter.")
        for layer, piece in zip(layers, _unstacked(tensor) if len(layers) > 1 else [tensor], strict=True):
            yield f"{block}.{layer}", piece

    def _require_heads(self, tensor: LazyTensor, heads: int, name: str) -> None:
        size = self._decoder.head_size
        if tensor.shape[:1] != (heads * size,) or size % 2:
            message = f"{name} in {self.where} is {list(tensor.shape)}, not the config's {heads} heads of {size} rows."
            raise ConversionError("shape_mismatch", f"{message} Give the config of the model that was trained.")


def _unstacked(tensor: LazyTensor) -> list[LazyTensor]:
    count = tensor.shape[0]
    return [window(tensor, number * tensor.numel // count, tensor.shape[1:]) for number in range(count)]
