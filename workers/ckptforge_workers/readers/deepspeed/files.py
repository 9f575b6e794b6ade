"""The files in a tag's folder, sorted by what their names say."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder

_N = r"(\d{1,9})"
_KINDS = {
    "model": re.compile(rf"mp_rank_{_N}_model_states\.pt"),
    "rank_model": re.compile(rf"zero_pp_rank_{_N}_mp_rank_{_N}_model_states\.pt"),
    "rank_optim": re.compile(rf"(?:bf16_)?zero_pp_rank_{_N}_?mp_rank_{_N}_?optim_states\.pt"),
    "expert": re.compile(rf"(?:layer_{_N}_)?expert_{_N}_mp_rank_{_N}_model_states\.pt"),
    "expert_optim": re.compile(rf"expp_rank_{_N}_mp_rank_{_N}_optim_states\.pt"),
    "layer": re.compile(rf"layer_{_N}(?:-model_{_N})?-model_states\.pt"),
}
_DEEPSPEED_LIKE = re.compile(r"(bf16_|zero_|layer_|mp_rank).*(model|optim)_states\.pt")


class TagFiles:
    """`numbered[kind]` maps the numbers in a file's name, the model-parallel rank last, to that name."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.uri = folder, folder.uri
        self.numbered: dict[str, dict[tuple[int, ...], str]] = {kind: {} for kind in _KINDS}
        for name in folder.file_names:
            self._add(name)
        if self.numbered["model"] and self.numbered["rank_model"]:
            raise not_one_save(f"{self.uri} holds model states of stage 3 and of an earlier stage.")
        self.stage3 = bool(self.numbered["rank_model"])
        self.universal = "zero" in folder.folder_names and not self.numbered["rank_optim"]

    def _add(self, name: str) -> None:
        for kind, pattern in _KINDS.items():
            if found := pattern.fullmatch(name):
                other = self.numbered[kind].setdefault(tuple(map(int, found.groups("0"))), name)
                if other != name:
                    raise not_one_save(f"{self.uri} holds both {other} and {name}.")
                return
        if _DEEPSPEED_LIKE.fullmatch(name):
            message = f"{name} in {self.uri} is from a layout that is not understood."
            raise ConversionError("unsupported_feature", f"{message} If it is a stray copy, move it away.")

    def open(self, name: str) -> File:
        file = self.folder.file(name)
        if file is None:
            raise self.missing([name], "Copy it there.")
        return file

    def missing(self, names: Iterable[str], advice: str) -> ConversionError:
        return ConversionError("incomplete_checkpoint", f"{self.uri} lacks {listing(names, 3)}. {advice}")

    def model_states(self, part: int) -> File:
        """Data-parallel rank 0's, of one model-parallel rank."""
        if not self.numbered["model"] and not self.stage3:
            raise self.missing(["mp_rank_00_model_states.pt"], "Copy it there; at stage 3, each rank has its own.")
        return self.open(f"{'zero_pp_rank_0_' if self.stage3 else ''}mp_rank_{part:02}_model_states.pt")

    def by_rank(self, kind: str, part: int) -> dict[int, File]:
        return {rank: self.open(name) for (rank, of), name in sorted(self.numbered[kind].items()) if of == part}

    def require_ranks(self, found: Mapping[int, File], world: int, part: int, ending: str, advice: str) -> None:
        if extra := [file.name for rank, file in found.items() if rank >= world]:
            raise not_one_save(f"The run in {self.uri} had {world} ranks, but there is also {listing(extra, 3)}.")
        if len(found) < world:
            prefix = "bf16_" if any(file.name.startswith("bf16_") for file in found.values()) else ""
            absent = islice((rank for rank in range(world) if rank not in found), 3)
            names = (f"{prefix}zero_pp_rank_{rank}_mp_rank_{part:02}_{ending}" for rank in absent)
            raise self.missing(names, f"It has {len(found)} of {world} such files. {advice}")


def not_one_save(finding: str) -> ConversionError:
    return ConversionError("corrupt_checkpoint", f"{finding} These files do not come from one save; copy them again.")
