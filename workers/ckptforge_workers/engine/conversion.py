"""A conversion is three calls: `prepare`, `write_files` and `commit`. A dry run is the first, and `plan`."""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import psutil

from ckptforge.errors import ConversionError
from ckptforge.publication.marker import Fence
from ckptforge.publication.provenance import without_private_paths
from ckptforge.publication.publication import Publication, shard_tag
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.recipe import Recipe
from ckptforge.schemas.manifest import Estimate, Manifest, Outcome, Plan, PlannedFile, Stats, WrittenFile
from ckptforge.schemas.messages import format_size
from ckptforge.schemas.progress import Phase, Progress
from ckptforge.storage import Storage
from ckptforge.storage.store import Receipt
from ckptforge_workers.description.client import answerer
from ckptforge_workers.engine.cores import usable_cores
from ckptforge_workers.engine.forward.check import require_runnable
from ckptforge_workers.engine.output_dtypes import warn_of_stored_dtypes
from ckptforge_workers.engine.runtime import choose_device, peak_memory
from ckptforge_workers.engine.transforming import Transformed
from ckptforge_workers.engine.verification import verify_stored
from ckptforge_workers.quantization.encoding import errors_of
from ckptforge_workers.streaming.blocks import cut, largest_grain
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import OutputFile, Values
from ckptforge_workers.streaming.pipeline import Pipeline, Sizing
from ckptforge_workers.writers.formats import lay_out


@dataclass(frozen=True)
class RunOptions:
    memory_budget: int
    device: str = "auto"
    storage: Storage = field(default_factory=Storage)
    on_progress: Callable[[Progress], None] = lambda _: None
    fence: Fence = field(default_factory=Fence)
    threads: int | None = None  # by default, one for each usable core


class Blueprint(NamedTuple):
    """The part of a preparation that can be stored. Two with one digest write the same bytes."""

    recipe: dict[str, Any]  # with the save, the tag and the key that were chosen
    sizes: dict[str, int]  # of each file
    digest: str  # of these, the sources' versions and the model's description


class FileReceipt(NamedTuple):
    file: WrittenFile
    upload: Receipt
    digest: str  # of the blueprint that it was written from


@dataclass
class Prepared:
    """Closing it without a commit removes all that was written."""

    recipe: Recipe
    options: RunOptions
    blueprint: Blueprint
    model: Transformed
    files: dict[str, OutputFile]
    sizing: Sizing
    evaluator: Evaluator
    publication: Publication | None  # a dry run needs no output
    started: float
    bytes_done: int = 0

    def report(self, phase: Phase, written: int = 0) -> None:
        self.bytes_done += written
        self.options.on_progress(Progress(phase, self.bytes_done, sum(self.blueprint.sizes.values())))

    def close(self) -> None:
        if self.publication:
            self.publication.close()


def prepare(recipe: Recipe, options: RunOptions) -> Prepared:
    """Plan every byte, and refuse what can be refused without reading the weights. Nothing is written."""
    started, recipe, storage = time.monotonic(), recipe.absolute(), options.storage
    device = choose_device(options.device)
    options.on_progress(Progress("reading", 0, 0))
    target = Target(recipe.output.uri, storage) if recipe.output.uri else None
    model = Transformed(recipe, storage, as_folder=not (target and target.single_file))
    if recipe.output.dtype is None:
        warn_of_stored_dtypes(model.checkpoint, model.findings)

    replacement = Replacement(recipe.output.if_exists, recipe.training)
    tag = shard_tag(target, replacement) if target else None
    files = {file.name: file for file in lay_out(model.checkpoint, recipe.output, tag, model.findings)}
    if "forward" in recipe.verify:
        require_runnable(recipe.output, model.checkpoint)
    if (grain := max(map(largest_grain, files.values()))) > max(options.memory_budget, 2**26):
        text = f"One tensor cannot be streamed and takes {format_size(grain)}, over the memory budget."
        model.findings.warn("over_budget", text)

    outcome, sizes = model.outcome(), {name: file.size for name, file in files.items()}
    planned = Outcome.model_validate({**outcome, "sizes": sizes}).model_dump_json()
    digest = hashlib.sha256(answerer() + planned.encode()).hexdigest()
    remote = any(storage.store(uri).remote for uri in storage.opened), bool(target and target.store.remote)
    threads = options.threads or usable_cores()
    sizing = Sizing.choose(options.memory_budget, threads, len(storage.opened), *remote, device.type == "cuda")
    evaluator = Evaluator(device, model.findings, model.leeway)
    publication = Publication(target, sizes, replacement, options.fence) if target else None
    blueprint = Blueprint(outcome["recipe"], sizes, digest)
    return Prepared(recipe, options, blueprint, model, files, sizing, evaluator, publication, started)


def write_files(prepared: Prepared, names: Iterable[str]) -> list[FileReceipt]:
    """Store these files where no loader sees them yet."""
    publication, storage = prepared.publication, prepared.options.storage
    if publication is None:
        raise ConversionError("invalid_recipe", "output.uri: This is required.")
    publication.open(prepared.sizing.upload_memory, will_verify=_reads_back(prepared.recipe))
    prepared.report("writing")
    pipeline = Pipeline(prepared.sizing, prepared.evaluator, partial(prepared.report, "writing"), storage.patience.end)
    uploads = publication.uploads
    written = pipeline.write([prepared.files[name] for name in names], uploads)
    storage.require_unchanged()
    return [FileReceipt(file, uploads[file.name].wait(), prepared.blueprint.digest) for file in written]


def commit(prepared: Prepared, receipts: Sequence[FileReceipt]) -> Manifest:
    """Run the recipe's checks, and publish."""
    own = {receipt.file.name: receipt for receipt in receipts if receipt.digest == prepared.blueprint.digest}
    if prepared.publication is None or own.keys() != prepared.files.keys():
        raise ConversionError("internal_error", "Some files of this output were not written, so it is not published.")
    files = [own[name].file for name in prepared.files]
    prepared.model.after_write()
    prepared.report("publishing")

    def verify(places: Mapping[str, str]) -> None:
        if _reads_back(prepared.recipe):
            prepared.report("verifying")
            verify_stored(prepared.recipe.verify, files, places, partial(prepared.model.findings.warn, "forward_check"))

    uploads = {name: receipt.upload for name, receipt in own.items()}
    return prepared.publication.commit(uploads, verify, lambda: _manifest(prepared, files))


def convert(recipe: Recipe, options: RunOptions) -> Manifest:
    with closing(prepare(recipe, options)) as prepared:
        return commit(prepared, write_files(prepared, prepared.files))


def plan(prepared: Prepared) -> Plan:
    if prepared.publication:
        prepared.publication.check()
    sizing, sizes = prepared.sizing, prepared.blueprint.sizes
    to_read, all_blocks, largest = prepared.options.storage.bytes_read, 0, 0
    for block in (block for file in prepared.files.values() for block in cut(file, sizing.block_memory)):
        to_read += sum(segment.reading.stored_bytes for segment in block.segments if segment.reading)
        all_blocks, largest = all_blocks + block.memory, max(largest, block.memory)
    in_flight = max(largest, min(all_blocks, sizing.blocks * sizing.block_memory))
    peak = psutil.Process().memory_info().rss + in_flight + min(sum(sizes.values()), sizing.upload_memory)
    files = [PlannedFile(name=name, size=size) for name, size in sizes.items()]
    stats = Estimate(bytes_read=to_read, bytes_written=sum(sizes.values()), peak_memory=peak)
    return Plan(**prepared.model.outcome(), files=files, stats=stats)


def _reads_back(recipe: Recipe) -> bool:
    return bool(set(recipe.verify) - {"finite"})


def _manifest(prepared: Prepared, files: list[WrittenFile]) -> Manifest:
    stats = Stats(
        bytes_read=prepared.options.storage.bytes_read,
        bytes_written=sum(file.size for file in files),
        seconds=round(time.monotonic() - prepared.started, 3),
        peak_memory=peak_memory(),
        device=str(prepared.evaluator.device),
    )
    outcome = prepared.model.outcome()
    outcome["training"] = outcome["recipe"].pop("training")
    pieces = (piece for file in prepared.files.values() for piece in file.pieces if isinstance(piece, Values))
    outcome["quantization"] = errors_of((piece.name, piece.tensor) for piece in pieces)
    return without_private_paths(Manifest(**outcome, job_id=prepared.options.fence.job_id, files=files, stats=stats))
