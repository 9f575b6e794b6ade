"""A conversion is three calls: `prepare`, `write_files` and `commit`. A dry run is the first, and `plan`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.publication.marker import Fence
from ckptforge.publication.provenance import without_private_paths
from ckptforge.publication.publication import Publication, shard_tag
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.recipe import Recipe
from ckptforge.recipe.numbering import with_step_filled_in
from ckptforge.schemas.manifest import Manifest, Plan, PlannedFile, Stats, WrittenFile
from ckptforge.schemas.messages import format_size, listing
from ckptforge.schemas.progress import Phase, Progress
from ckptforge.storage import Storage
from ckptforge.storage.store import Receipt, Sink
from ckptforge_workers.engine.blueprint import Blueprint
from ckptforge_workers.engine.cores import usable_cores
from ckptforge_workers.engine.forward.check import require_runnable
from ckptforge_workers.engine.output_dtypes import warn_of_stored_dtypes
from ckptforge_workers.engine.runtime import arithmetic_of, choose_device, peak_memory
from ckptforge_workers.engine.transforming import Transformed
from ckptforge_workers.engine.verification import verify_stored
from ckptforge_workers.quantization.encoding import errors_of
from ckptforge_workers.streaming.blocks import largest_grain
from ckptforge_workers.streaming.estimates import estimate
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import OutputFile, Values
from ckptforge_workers.streaming.pipeline import Pipeline
from ckptforge_workers.streaming.sizing import Sizing
from ckptforge_workers.tensors import CPU
from ckptforge_workers.writers.formats import lay_out

if TYPE_CHECKING:
    from ckptforge.publication.hub_publication import HubPublication


@dataclass(frozen=True)
class RunOptions:
    memory_budget: int
    device: str = "auto"
    storage: Storage = field(default_factory=Storage)
    on_progress: Callable[[Progress], None] = lambda _: None
    fence: Fence = field(default_factory=Fence)
    threads: int | None = None  # by default, one for each usable core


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
    target: Target | None  # a dry run needs no output
    tag: str | None  # in the names of its shards
    publication: "Publication | HubPublication | None"
    started: float
    bytes_done: int = 0
    others_peak_memory: int = 0  # of the processes that wrote shards for it

    @property
    def reads_back(self) -> bool:
        return bool(set(self.recipe.verify) - {"finite"})

    def report(self, phase: Phase, written: int = 0) -> None:
        self.bytes_done += written
        self.options.on_progress(Progress(phase, self.bytes_done, sum(self.blueprint.sizes.values())))

    def close(self) -> None:
        if self.publication:
            self.publication.close()


def prepare(recipe: Recipe, options: RunOptions, earlier: Blueprint | None = None) -> Prepared:
    """Plan every byte, and refuse what can be refused without reading the weights. Nothing is written."""
    started, storage = time.monotonic(), options.storage
    recipe = earlier.follow(storage) if earlier else recipe.absolute()
    if options.fence.job_id is None:  # a job's output was settled when it was accepted
        recipe = with_step_filled_in(recipe, storage).absolute()
    options.on_progress(Progress("reading", 0, 0))
    storage.on_reading = lambda share: options.on_progress(Progress("reading", 0, 0, share))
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

    sizes = {name: file.size for name, file in files.items()}
    remote = any(storage.store(uri).remote for uri in storage.opened), bool(target and target.reader.remote)
    device = choose_device(options.device, computes=model.computes)
    threads = options.threads or usable_cores()
    sizing = Sizing.choose(options.memory_budget, threads, len(storage.opened), *remote, device != CPU)
    evaluator = Evaluator(device, model.findings, model.leeway)
    publication: Publication | HubPublication | None = None
    if target and (branch := target.branch()):
        from ckptforge.publication import hub_publication  # which loads huggingface_hub

        publication = hub_publication.HubPublication(target, branch, sizes, recipe, options.fence)
        sizing = replace(sizing, lanes=min(sizing.lanes, publication.files_at_once))
    elif target:
        publication = Publication(target, sizes, replacement, options.fence)
    if earlier:
        earlier.open_the_rest(storage)
        model.findings.take_in(earlier.warnings)
    blueprint = Blueprint.of(model.outcome(), files, storage, arithmetic_of(device) if model.computes else "")
    return Prepared(recipe, options, blueprint, model, files, sizing, evaluator, target, tag, publication, started)


def write_files(prepared: Prepared, names: Iterable[str]) -> list[FileReceipt]:
    """Store these files where no loader sees them yet."""
    if prepared.publication is None:
        raise ConversionError("invalid_recipe", "output.uri: This is required.")
    prepared.publication.open(prepared.sizing.upload_memory, will_verify=prepared.reads_back)
    return stream(prepared, names, prepared.publication.uploads)


def stream(prepared: Prepared, names: Iterable[str], uploads: Mapping[str, Sink]) -> list[FileReceipt]:
    storage = prepared.options.storage
    prepared.report("writing")
    pipeline = Pipeline(prepared.sizing, prepared.evaluator, partial(prepared.report, "writing"), storage.patience.end)
    written = pipeline.write([prepared.files[name] for name in names], uploads)
    storage.require_unchanged()
    return [FileReceipt(file, uploads[file.name].wait(), prepared.blueprint.digest) for file in written]


def require_reproducible(prepared: Prepared, files: Sequence[WrittenFile]) -> None:
    """That the sources still give these files. Nothing is written."""
    storage, names = prepared.options.storage, [file.name for file in files]
    pipeline = Pipeline(prepared.sizing, prepared.evaluator, lambda _: prepared.report("writing"), storage.patience.end)
    again = pipeline.write([prepared.files[name] for name in names], dict.fromkeys(names, _Nowhere()))
    storage.require_unchanged()
    if stale := [file.name for file in files if file not in again]:
        message = f"A source file has changed since {listing(stale)} was made of it, though not in size or time."
        raise ConversionError("source_changed", f"{message} Convert again once nothing is writing to it.")


class _Nowhere(Sink):
    def write(self, data: memoryview) -> None: ...

    def finish(self) -> None: ...

    def stop(self) -> None: ...

    def wait(self) -> Receipt:
        return Receipt("", "")


def commit(prepared: Prepared, receipts: Sequence[FileReceipt]) -> Manifest:
    """Run the recipe's checks, and publish."""
    own = {receipt.file.name: receipt for receipt in receipts if receipt.digest == prepared.blueprint.digest}
    if prepared.publication is None or own.keys() != prepared.files.keys():
        raise ConversionError("internal_error", "Some files of this output were not written, so it is not published.")
    files = [own[name].file for name in prepared.files]
    prepared.model.after_write()
    prepared.report("publishing")

    def verify(places: Mapping[str, str]) -> None:
        if prepared.reads_back:
            prepared.report("verifying")
            verify_stored(prepared.recipe.verify, files, places, partial(prepared.model.findings.warn, "forward_check"))

    uploads = {name: receipt.upload for name, receipt in own.items()}
    return prepared.publication.commit(uploads, verify, lambda: _manifest(prepared, files))


def plan(prepared: Prepared) -> Plan:
    if prepared.publication:
        prepared.publication.check()
    files = [PlannedFile(name=name, size=size) for name, size in prepared.blueprint.sizes.items()]
    sizing = prepared.sizing
    if prepared.target and (branch := prepared.target.branch()):
        sizing = replace(sizing, upload_memory=branch.held_by_uploads(sizing.upload_memory))
    stats = estimate(prepared.files.values(), sizing, prepared.options.storage.bytes_read)
    return Plan(**prepared.model.outcome(), files=files, stats=stats)


def _manifest(prepared: Prepared, files: list[WrittenFile]) -> Manifest:
    stats = Stats(
        bytes_read=prepared.options.storage.bytes_read,
        bytes_written=sum(file.size for file in files),
        seconds=round(time.monotonic() - prepared.started, 3),
        peak_memory=max(peak_memory(), prepared.others_peak_memory),
        device=str(prepared.evaluator.device),
    )
    outcome = prepared.model.outcome()
    outcome["training"] = outcome["recipe"].pop("training")
    pieces = (piece for file in prepared.files.values() for piece in file.pieces if isinstance(piece, Values))
    outcome["quantization"] = errors_of((piece.name, piece.tensor) for piece in pieces)
    return without_private_paths(Manifest(**outcome, job_id=prepared.options.fence.job_id, files=files, stats=stats))
