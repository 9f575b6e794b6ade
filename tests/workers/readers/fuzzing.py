"""Fuzz targets for each parser. Any outcome but a result or a coded error, within the caps, is a finding.

For a long run: python -m tests.workers.readers.fuzzing CASES [SEED] [TARGET]...
"""

import argparse
import io
import json
import pickletools
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import psutil
import safetensors.torch
import torch
import yaml

from ckptforge import ConversionError, Recipe
from ckptforge.recipe.source import Source
from ckptforge.storage import Storage
from ckptforge_workers.readers.opening import open_source
from tests.workers.readers.saving import grid, save_dcp, saved, weights

MEMORY_CAP, SECONDS_CAP = 512 * 2**20, 5
ODD_BYTES = (
    b"\0",
    b"\xff" * 4,
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"\x80",
    b"\1",
    b"{",
    b"[" * 99,
    b"\n",
    b"&a ",
    b"*a",
)
ODD_VALUES = (None, True, -1, 0, 2**63, 10**400, 1.5, float("nan"), "", "\ud800", "../x", "(", [], [[]], {}, {"a": 1})
ODD_OPCODES = (b"N", b"]", b"}", b")", b"(", b"0", b"2", b"\x88", b"\x85", b"K\0", b"K\1", b"J\xff\xff\xff\xff", b"R")
ODD_OPCODES += (b"J\xff\xff\xff\x7f", b"\x8a\x08" + b"\x7f" * 8, b"\x8c\1x", b"C\1x", b"G" + bytes(8), b"cx\ny\n)R")
RECIPE = {
    "source": {"uri": "s3://runs/7", "checkpoint": "latest", "base": "hf://a/b@c"},
    "steps": [
        {"op": "keep", "match": r"^(layers\.\d{1,3}|(?P<n>[a-z]+))(?i:\p{L})\1$"},
        {"op": "merge_lora", "adapter": "file:///a", "scale": 0.5},
        {"op": "interpolate_positions", "length": 64},
        {"op": "set_config", "values": {"a": [1, {"b": None}]}},
    ],
    "output": {"uri": "~/out", "dtype": "bf16", "max_shard_size": "5GB"},
    "verify": ["finite"],
}


def scramble(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        new = rng.choice((rng.randbytes(1), rng.choice(ODD_BYTES), data[other : other + rng.randrange(30)]))
        data[at : at + (len(new) if rng.random() < 0.8 else rng.choice((0, 1, 9, len(data))))] = new
    return bytes(data)


def scramble_pickle(data, rng):
    """Swaps whole instructions, which gets further than flipping bytes."""
    starts = [position for _, _, position in pickletools.genops(data)]
    pieces = [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(pieces))
        alike = [piece for piece in pieces if piece[:1] == pieces[at][:1]]
        pieces[at] = rng.choice(rng.choice((ODD_OPCODES, pieces, alike)))
    return b"".join(pieces) if rng.random() < 0.9 else scramble(data, rng)


def scramble_document(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        if isinstance(value, str) and rng.random() < 0.6:
            return scramble(value.encode(), rng).decode(errors="replace")
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = scramble_document(value[key], rng)
    return copy


def scramble_json(document, rng):
    if rng.random() < 0.3:
        return scramble(json.dumps(document).encode(), rng)
    return json.dumps(scramble_document(document, rng)).encode()


class Targets:
    """Each public method runs one case."""

    def __init__(self, folder):
        self._folder = folder
        state = weights() | {"t": torch.ones(3, 2).T, "f8": torch.zeros(4, dtype=torch.float8_e5m2)}
        state["p"] = torch.nn.Parameter(torch.ones(2))
        state["p"].note = state["t"].note = 1
        wrapper = {"state_dict": state, "args": argparse.Namespace(size=torch.Size([2]), seen={1}), "step": 3}
        self._zip, self._legacy = saved(wrapper), saved(wrapper, legacy=True)
        self._safetensors = safetensors.torch.save(weights())
        boxes = {"model.embed.weight": grid([0, 3, 7], [0, 2, 5])}
        dcp = save_dcp(folder / "dcp", {"model": weights(), "step": 3}, boxes)
        self._dcp = {path.name: path.read_bytes() for path in sorted(dcp.iterdir())}

    def zip(self, rng):
        self._read("zip", {"m.pt": scramble(self._zip, rng)})

    def pickle(self, rng):
        stream = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self._zip)) as old, zipfile.ZipFile(stream, "w") as new:
            for name in old.namelist():
                new.writestr(name, scramble_pickle(old.read(name), rng) if name.endswith(".pkl") else old.read(name))
        self._read("pickle", {"m.pt": stream.getvalue()})

    def legacy(self, rng):
        self._read("legacy", {"m.pt": scramble(self._legacy, rng)})

    def safetensors(self, rng):
        end = 8 + int.from_bytes(self._safetensors[:8], "little")
        header = scramble_json(json.loads(self._safetensors[8:end]), rng)
        data = len(header).to_bytes(8, "little") + header + self._safetensors[end:]
        self._read("safetensors", {"m.safetensors": data if rng.random() < 0.8 else scramble(self._safetensors, rng)})

    def index(self, rng):
        index = scramble_json({"weight_map": dict.fromkeys(weights(), "a.safetensors")}, rng)
        self._read("index", {"a.safetensors": self._safetensors, "model.safetensors.index.json": index})

    def dcp(self, rng):
        name, change = (".metadata", scramble_pickle) if rng.random() < 0.8 else ("__0_0.distcp", scramble)
        self._read("dcp", self._dcp | {name: change(self._dcp[name], rng)})

    def recipe(self, rng):
        as_yaml = rng.random() < 0.4
        Recipe.parse(scramble(yaml.safe_dump(RECIPE).encode(), rng) if as_yaml else scramble_json(RECIPE, rng))

    def _read(self, target, files):
        folder = self._folder / target
        folder.mkdir(exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        for tensor in open_source(Source(uri=str(folder)), Storage()).tensors.values():
            if tensor.grain < 10**6:
                count = min(tensor.numel, 1000)
                assert tensor.read(0, count).shape == (count,)


TARGETS = [name for name in vars(Targets) if not name.startswith("_")]


class OutOfTime(BaseException):
    pass


def _out_of_time(*_):
    raise OutOfTime


def fuzz(cases, seed, names):
    """Caps this process's memory for good, so run it in one of its own."""
    report = {name: {"outcomes": Counter(), "findings": {}} for name in names}
    signal.signal(signal.SIGPROF, _out_of_time)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        targets = Targets(Path(folder))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_CAP,) * 2)
        for name in names:
            for case in range(cases):
                signal.setitimer(signal.ITIMER_PROF, SECONDS_CAP)
                try:
                    getattr(targets, name)(random.Random(f"{seed}/{case}"))
                    report[name]["outcomes"]["read"] += 1
                except ConversionError as error:
                    report[name]["outcomes"][error.code] += 1
                except (Exception, OutOfTime) as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    report[name]["findings"][f"{frame.filename}:{frame.lineno}"] = f"case {case}: {error!r:.200}"
        signal.setitimer(signal.ITIMER_PROF, 0)
    return report


if __name__ == "__main__":
    print(json.dumps(fuzz(int(sys.argv[1]), "".join(sys.argv[2:3]), sys.argv[3:] or TARGETS), indent=1))
