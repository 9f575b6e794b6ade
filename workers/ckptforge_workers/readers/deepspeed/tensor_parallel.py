"""AutoTP: joins the tensor-parallel ranks' shards, by the record that DeepSpeed saves with them."""

import re
from collections.abc import Collection, Sequence

from ckptforge.errors import ConversionError
from ckptforge.recipe.patterns import Pattern
from ckptforge.schemas.messages import listing
from ckptforge_workers.readers.deepspeed.fields import Field, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates
from ckptforge_workers.readers.deepspeed.refusals import TO_UNIVERSAL, unsupported
from ckptforge_workers.tensors import LazyTensor, concat

# Kinds of shard that only Megatron's records have.
_MEGATRON = ("parameter_to_average_patterns", "parameter_with_2_sub_params_cat_dim_0", "padded_vocab_size")


def require_record(files: TagFiles, states: ModelStates) -> None:
    record = states.root["universal_checkpoint_info"]
    if files.universal:
        return
    if not record["tp_replicated_parameter_patterns"] or any(record[key] for key in _MEGATRON):
        feature = "Megatron tensor parallelism, or another kind that does not record how its tensors were cut"
        raise unsupported(files, feature, "Use the training framework's own converter.")
    if record["parameter_with_sub_params"].value:
        raise unsupported(files, "AutoTP over fused weights", TO_UNIVERSAL)
    if record["autotp_unsupported_parameter_patterns"].value:
        raise unsupported(files, "AutoTP over layers whose cuts DeepSpeed does not record")


def join_shards(files: TagFiles, states: ModelStates, ranks: Sequence[Tensors]) -> Tensors:
    if uneven := [name for rank in ranks for name in rank.keys() ^ ranks[0].keys()]:
        raise not_one_save(f"Only some tensor-parallel ranks in {files.uri} have {listing(sorted(set(uneven)))}.")
    ties: dict[LazyTensor, list[str]] = {}
    for name, tensor in ranks[0].items():
        ties.setdefault(tensor, []).append(name)
    record = _Record(files, states)
    joined = {tensor: record.join(names, [rank[names[0]] for rank in ranks]) for tensor, names in ties.items()}
    return {name: joined[tensor] for name, tensor in ranks[0].items()}


class _Patterns:
    """AutoTP writes one pattern for each parameter. Those are looked up, or the work would be quadratic."""

    def __init__(self, field: Field) -> None:
        self._exact = {text.text() for text in field.elements()}
        loose = (text for text in sorted(self._exact) if text != _pattern_of(text[1:-1].replace("\\", "")))
        try:
            self._loose = list(map(Pattern, loose))
        except ConversionError:
            raise field.damaged("regular expressions") from None

    def cover(self, names: Collection[str]) -> bool:
        return any(_pattern_of(name) in self._exact or any(item.match(name) for item in self._loose) for name in names)


def _pattern_of(name: str) -> str:
    return f"^{re.escape(name)}$"


class _Record:
    def __init__(self, files: TagFiles, states: ModelStates) -> None:
        self._files, self._buffers = files, states.buffers
        self._record = record = states.root["universal_checkpoint_info"]
        self._replicated = _Patterns(record["tp_replicated_parameter_patterns"])
        self._by_rows = _Patterns(record["parameter_with_row_parallelism_patterns"])

    def join(self, names: list[str], shards: list[LazyTensor]) -> LazyTensor:
        """One tensor, which has several names if it is tied. The record knows only one of them."""
        first = shards[0]
        if all(shard is first for shard in shards):  # a universal checkpoint's, already whole
            return first
        if self._replicated.cover(names) or not self._buffers.isdisjoint(names):
            if any(shard.shape != first.shape for shard in shards):
                raise self._misfit(names[0], shards)
            return first
        axis = 1 if self._by_rows.cover(names) else 0
        others = {(shard.ndim, shard.dtype, shard.shape[:axis], shard.shape[axis + 1 :]) for shard in shards}
        if first.ndim <= axis or len(others) > 1:
            raise self._misfit(names[0], shards)
        whole = concat(shards, axis)
        if not self._is_plain_join(names, whole):
            raise unsupported(self._files, f"tensor parallelism that does not simply cut {names[0]}", TO_UNIVERSAL)
        return whole

    def _is_plain_join(self, names: list[str], whole: LazyTensor) -> bool:
        """Newer releases also map every piece, which shows repeated key-value heads and interleaved cuts."""
        maps = self._record["affine_map"]["params"]
        if not maps:
            return bool(self._record["tp_replicated_parameter_patterns"]) and not self._files.universal
        described = next(filter(None, (maps[_pattern_of(name)] for name in names)), None)
        if described is None or described["logical_shape"].shape() != whole.shape:
            return False
        ranks = described["ranks"]
        return isinstance(ranks.value, dict) and all(len(ranks[at]["pieces"].elements()) <= 1 for at in ranks.value)

    def _misfit(self, name: str, shards: list[LazyTensor]) -> ConversionError:
        shapes = listing(str(list(shard.shape)) for shard in shards)
        return not_one_save(f"The shards of {name} in {self._files.uri} do not fit together: {shapes}.")
