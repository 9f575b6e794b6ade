"""The master weights in the ranks' optimizer files. Adam's moments lie beside them, and are never read."""

from dataclasses import dataclass

from ckptforge.storage import File
from ckptforge_workers.readers.deepspeed.experts import Experts
from ckptforge_workers.readers.deepspeed.fields import Field, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates, different_steps
from ckptforge_workers.readers.deepspeed.partitions import Partition, cut_flat_group, cut_striped_group
from ckptforge_workers.readers.deepspeed.refusals import unsupported
from ckptforge_workers.readers.torch_save.pickles import Stub
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef


@dataclass(frozen=True, slots=True)
class _Rank:
    """All that is kept of one rank's file."""

    file: File
    step: float
    counts: list[int]  # for each group, the ranks that it is spread over
    partitions: list[Partition]
    paddings: list[list[int]]  # on rank 0 only: for each group, what follows each tensor


class RankFiles:
    """Reads one save's rank files, and holds them all to one step."""

    def __init__(self, files: TagFiles, experts: Experts) -> None:
        self._files, self._experts = files, experts
        self._first: _Rank | None = None

    def masters(self, states: ModelStates, part: int) -> Tensors:
        found = self._files.by_rank("rank_optim", part)
        if found and not states.groups:
            raise states.too_old()
        if not states.groups or (states.stage == 0 and not self._files.numbered["rank_optim"]):
            return {}
        ranks = self._files.folder.read_each(lambda rank: self._read(found[rank], rank, states), list(found))
        advice = "Stage 3 keeps its weights nowhere else."
        if states.stage < 3:
            advice = "Restore them, or set `weights: module` for the weights in training precision."
        self._files.require_ranks(found, states.world, part, "optim_states.pt", advice)
        self._require_one_save(ranks)
        masters: Tensors = {}
        for group, shapes in enumerate(states.groups):
            partitions = [rank.partitions[group] for rank in ranks]
            if states.stage == 3:
                masters |= cut_striped_group(partitions, shapes)
                continue
            for members, names in self._experts.owners(list(shapes), ranks[0].counts[group]):
                tensors = cut_flat_group([partitions[rank] for rank in members], shapes, ranks[0].paddings[group])
                masters |= dict(zip(names, tensors.values(), strict=True))
        return masters

    def require_step_of(self, states: ModelStates) -> None:
        """Not a rule by itself: a run that was resumed with a fresh optimizer counts fewer steps."""
        skipped = states.root["skipped_steps"].value
        taken = states.step - (skipped if isinstance(skipped, int) else 0)
        if self._first and self._first.step not in (0, taken):
            raise different_steps(states.file, states.step, self._first.file, self._first.step)

    def require_no_later_than(self, states: ModelStates) -> None:
        """No optimizer takes more steps than its engine counts. An engine that counts none was not the one to step."""
        if self._first and 0 < states.step < self._first.step:
            raise different_steps(states.file, states.step, self._first.file, self._first.step)

    def _require_one_save(self, ranks: list[_Rank]) -> None:
        first = self._first = self._first or ranks[0]
        for rank in ranks:
            if rank.step != first.step:
                raise different_steps(rank.file, rank.step, first.file, first.step)
            if rank.counts != ranks[0].counts:
                raise not_one_save(f"{rank.file.uri} is partitioned differently from {ranks[0].file.name}.")

    def _read(self, file: File, rank: int, states: ModelStates) -> _Rank:
        optimizer = Field.root(TorchFile(file))["optimizer_state_dict"]
        if optimizer["ds_zero_partition_groups"]:
            raise unsupported(self._files, "AutoEP")
        stored = optimizer["fp32_flat_groups" if states.stage == 3 else "single_partition_of_fp32_groups"].elements()
        if len(stored) != len(states.groups):
            finding = f"{file.uri} holds {len(stored)} parameter groups of stage {states.stage}"
            raise not_one_save(f"{finding}, where {states.file.name} lists {len(states.groups)}.")
        counts = self._counts(optimizer["partition_count"], states)
        # With round-robin gradients, some releases record the slices in an order that is not the stored one.
        # With no config to tell, experts need the record all the same: nothing else shows the order of their ranks.
        trusted = not states.zero_config["round_robin_gradients"].value and (states.has_config or self._experts.tensors)
        records = dict(enumerate(optimizer["param_slice_mappings"].elements())) if trusted else {}
        partitions = [Partition(values.flat(), _first_slice(records.get(at))) for at, values in enumerate(stored)]
        if not all(partition.values.is_float for partition in partitions):
            raise optimizer.damaged("partitions of floats")
        paddings = _paddings(optimizer["param_alignment_paddings"], states) if rank == 0 else []
        return _Rank(file, _optimizer_step(optimizer), counts, partitions, paddings)

    def _counts(self, field: Field, states: ModelStates) -> list[int]:
        each = field.elements() if isinstance(field.value, list) else [field] * len(states.groups)
        if len(each) != len(states.groups):
            raise field.damaged("one number for each parameter group")
        counts = [count.count(1) for count in each]
        for count, shapes in zip(counts, states.groups, strict=True):
            of_experts = all(map(self._experts.includes, shapes))
            if count != states.world and not (of_experts and states.stage < 3 and states.world % count == 0):
                finding = f"{field.saved.file.uri} is from a run on {count} ranks"
                raise not_one_save(f"{finding}, but {states.file.name} is from one on {states.world}.")
        return counts


def _paddings(field: Field, states: ModelStates) -> list[list[int]]:
    if not field:
        return [[0] * len(shapes) for shapes in states.groups]
    paddings = [[padding.count() for padding in group.elements()] for group in field.elements()]
    if list(map(len, paddings)) != list(map(len, states.groups)):
        raise not_one_save(f"{field.saved.file.uri} and {states.file.name} list different parameters.")
    return paddings


def _first_slice(record: Field | None) -> tuple[str, int] | None:
    for name, address in record.value.items() if record and isinstance(record.value, dict) else ():
        count = address.state.get("numel") if isinstance(address, Stub) and isinstance(address.state, dict) else None
        if isinstance(name, str) and isinstance(count, int) and count > 0:
            return name, count
    return None


def _optimizer_step(optimizer: Field) -> float:
    """Rank files do not record the global step, but most optimizers count their own. 0 where there is no count."""
    inner = optimizer["base_optimizer_state"] or optimizer["optimizer_state_dict"]
    state = inner["state"].value
    holders = [inner["state"][key] for key in state if isinstance(key, int)] if isinstance(state, dict) else []
    # Fused optimizers count in their groups, and an elastic checkpoint has a bare list of states.
    holders += (inner if isinstance(inner.value, list) else inner["param_groups"]).elements()
    step = next(filter(None, (holder["step"] for holder in holders)), optimizer["base_optimizer_state_step"])
    value = step.value or 0
    if isinstance(value, TensorRef) and (counter := step.tensor()).numel == 1 and counter.dtype.itemsize > 1:
        value = counter.numbers(0, 1).item()
    if not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise step.damaged("a count of steps")
    return value
