"""Mixture-of-experts layers: a file for each expert, and optimizer groups that number the experts locally."""

import re
from collections import Counter
from collections.abc import Iterator

from ckptforge_workers.readers.deepspeed.fields import Field, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates, read_tensors
from ckptforge_workers.readers.torch_save.torch_file import TorchFile

_EXPERT = re.compile(r"(?P<layer>.*deepspeed_moe\.experts\.deepspeed_experts\.)(?P<number>[0-9]{1,9})(?P<rest>\..+)")


def without_expert_number(name: str) -> str:
    found = _EXPERT.fullmatch(name)
    return found["layer"] + found["rest"] if found else name


class Experts:
    """`tensors` has every expert in training precision, under its global number. A dense model has none."""

    def __init__(self, files: TagFiles, states: ModelStates, skipped: list[str]) -> None:
        self._uri, self._world = files.uri, states.world
        self._consecutive = bool(states.root["ds_config"]["use_data_before_expert_parallelism"].value)
        self.tensors: Tensors = {}

        def read(item: tuple[tuple[int, ...], str]) -> Tensors:
            (_, number, _), file = item
            tensors = read_tensors(Field.root(TorchFile(files.open(file))), skipped)
            if not all((found := _EXPERT.fullmatch(name)) and int(found["number"]) == number for name in tensors):
                raise not_one_save(f"{file} in {files.uri} holds tensors that are not expert {number}'s.")
            return tensors

        _require_every_file(files, states.root["num_experts"])
        for tensors in files.folder.read_each(read, sorted(files.numbered["expert"].items())):
            if not self.tensors.keys().isdisjoint(tensors):
                raise not_one_save(f"Two expert files in {files.uri} hold the same tensors.")
            self.tensors |= tensors
        experts = {(found["layer"], found["number"]) for name in self.tensors if (found := _EXPERT.fullmatch(name))}
        self._in_layer = Counter(layer for layer, _ in experts)

    def includes(self, name: str) -> bool:
        return bool(self._in_layer and (found := _EXPERT.fullmatch(name)) and found["layer"] in self._in_layer)

    def owners(self, names: list[str], ranks: int) -> Iterator[tuple[range, list[str]]]:
        """For a group that is spread over `ranks` ranks: each such set of ranks, and its tensors' global names."""
        sets = self._world // ranks
        for index in range(sets):
            members = (
                range(index * ranks, (index + 1) * ranks) if self._consecutive else range(self._world)[index::sets]
            )
            yield members, names if sets == 1 else [self._global_name(name, index, sets) for name in names]

    def _global_name(self, name: str, index: int, sets: int) -> str:
        found = _EXPERT.fullmatch(name)
        each, uneven = divmod(self._in_layer[found["layer"]] if found else 0, sets)
        if not found or uneven or int(found["number"]) >= each:
            raise not_one_save(f"{name} in {self._uri} does not fit experts that are spread over {sets} ranks.")
        return f"{found['layer']}{int(found['number']) + index * each}{found['rest']}"


def _require_every_file(files: TagFiles, recorded: Field) -> None:
    # Early releases have one number, and one file for an expert in all layers.
    counts = [count.count() for count in ([recorded] if isinstance(recorded.value, int) else recorded.elements())]
    present = files.numbered["expert"]
    for layer, count in enumerate(counts):
        if (absent := next((number for number in range(count) if (layer, number, 0) not in present), None)) is not None:
            raise files.missing([f"layer_{layer}_expert_{absent}_mp_rank_00_model_states.pt"], "Copy it there.")
    if len(present) != sum(counts):
        raise not_one_save(f"{files.uri} holds {len(present)} expert files, but the model has {sum(counts)} experts.")
