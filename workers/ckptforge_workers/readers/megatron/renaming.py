"""Megatron's whole tensors as transformers stores them."""

from collections.abc import Iterator

from ckptforge.errors import ConversionError
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.readers.decoders import in_rotary_halves, split_qkv
from ckptforge_workers.readers.megatron.families import DENSE_LAYERS, Architecture
from ckptforge_workers.readers.megatron.names import EMBEDDING, FINAL_NORM, GATE, HEAD, UP, Piece, Save, is_value_head
from ckptforge_workers.readers.samples import same_values
from ckptforge_workers.tensors import LazyTensor, map_rows, narrow

_EMBEDDING, _HEAD, _VALUE_HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
_OUTSIDE_LAYERS = {EMBEDDING: _EMBEDDING, FINAL_NORM: "model.norm.weight", HEAD: _HEAD}
_MODULES = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
}
_ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


class Renamed:
    """`tensors` have the names that `save_pretrained` writes."""

    def __init__(self, save: Save, model: Architecture) -> None:
        self._options, self._model, self._where = save.options, model, save.names.where
        self.tensors: dict[str, LazyTensor] = {}
        self.findings: list[Finding] = []
        for piece in save.pieces:
            self._require_plain(piece)
            for name, tensor in self._named(piece):
                if name in self.tensors:
                    raise ConversionError("corrupt_checkpoint", f"{self._where} holds two tensors that are {name}.")
                self.tensors[name] = self._with_usual_meaning(name, tensor)
        self._cut_padding()
        self._settle_head()

    def _require_plain(self, piece: Piece) -> None:
        tensor = piece.tensor
        if not tensor.is_float or tensor.dtype.itemsize == 1:
            message = f"{piece.name} in {self._where} is quantized, and its scales are Transformer Engine's own."
            raise ConversionError("unsupported_feature", f"{message} Save it with --ckpt-format torch_dist.")
        if not tensor.numel or tensor.ndim not in (1, 2):
            raise self._misfit(piece.name, tensor, "a matrix or a vector")

    def _named(self, piece: Piece) -> Iterator[tuple[str, LazyTensor]]:
        if piece.layer is None:
            yield _OUTSIDE_LAYERS[piece.role], piece.tensor
            return
        family, layer = self._model.family, f"model.layers.{piece.layer}"
        module, _, kind = piece.role.rpartition(".")
        if module in _MODULES:
            yield f"{layer}.{_MODULES[module]}.{kind}", piece.tensor
        elif module == "self_attention.linear_qkv":
            self._require_heads(piece)
            for letter, tensor in zip("qkv", split_qkv(piece.tensor, self._model), strict=True):
                yield f"{layer}.self_attn.{letter}_proj.{kind}", tensor
        elif module == "mlp.router":
            yield f"{layer}.{family.sparse_block}.gate.{kind}", piece.tensor
        else:
            is_dense = piece.expert is None
            owner = "mlp" if is_dense else f"{family.sparse_block}.experts.{piece.expert}"
            gate, up, down = DENSE_LAYERS if is_dense else family.expert_layers
            projection = {GATE: gate, UP: up}.get(kind[-2:], down)
            yield f"{layer}.{owner}.{projection}.{kind.partition('_')[0]}", piece.tensor

    def _require_heads(self, fused: Piece) -> None:
        model = self._model
        if fused.tensor.shape[0] != (model.heads + 2 * model.groups) * model.head_size:
            heads = f"{model.heads} attention heads and {model.groups} key-value heads of size {model.head_size}"
            raise self._misfit(fused.name, fused.tensor, f"the config's {heads}")

    def _with_usual_meaning(self, name: str, tensor: LazyTensor) -> LazyTensor:
        module = name.split(".")[-2]
        if module in _ROTATED and self._options.get("rotary_interleaved"):
            size = self._model.head_size
            if size % 2 or tensor.shape[0] % size:
                raise self._misfit(name, tensor, f"heads of size {size}")
            tensor = in_rotary_halves(tensor, size)
        if module.endswith("norm") and self._options.get("layernorm_zero_centered_gamma"):
            tensor = map_rows(lambda _, values: values + 1, [tensor], rows=1)
        return tensor

    def _settle_head(self) -> None:
        tensors, is_tied = self.tensors, self._options.ties_head
        embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
        if head and is_value_head(head):
            tensors[_VALUE_HEAD] = tensors.pop(_HEAD)
        # A last stage keeps a copy of a tied head. It is looked at, since not every trainer heeds the option.
        elif is_tied and embedding and (head is None or same_values(embedding, head)):
            tensors[_HEAD] = embedding
        elif is_tied is False and head is None:
            message = f"{self._where} lacks {HEAD}, which the run did not tie. Copy the files of every stage."
            raise ConversionError("incomplete_checkpoint", message)

    def _cut_padding(self) -> None:
        tokens = self._model.tokens
        names = [name for name in (_EMBEDDING, _HEAD) if name in self.tensors and self.tensors[name].shape[0] > tokens]
        if names and (least := self._fewest_tokens(self.tensors[names[0]].shape[0])) > tokens:
            message = f"{self._where} seems to have {least:,} tokens or more, and the config's vocab_size is"
            self.findings.append(doubt("cut_tokens", f"{message} {tokens:,}. The rest would be cut off as padding."))
        self.tensors |= {name: narrow(self.tensors[name], 0, 0, tokens) for name in names}

    def _fewest_tokens(self, rows: int) -> int:
        """That the run can have had. Megatron pads to the next multiple that its tensor ranks can share."""
        count = self._options.count
        multiple = (count("make_vocab_size_divisible_by") or rows) * (count("tensor_model_parallel_size") or 1)
        return min(rows, count("vocab_size") or rows - multiple + 1)

    def _misfit(self, name: str, tensor: LazyTensor, wanted: str) -> ConversionError:
        message = f"{name} in {self._where} is {list(tensor.shape)}, which does not fit {wanted}."
        return ConversionError("shape_mismatch", f"{message} Give the config of the model that it is.")
