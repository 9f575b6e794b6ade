"""What every hook does when a checkpoint has been saved, whichever framework saved it."""

import hashlib
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ckptforge.client import Client, Job
from ckptforge.client.staging import checked_stage
from ckptforge.errors import ConversionError
from ckptforge.hooks.delivery import Delivery
from ckptforge.hooks.faults import logged
from ckptforge.hooks.holding import FILES, Hold, Ticket, holds_in
from ckptforge.hooks.live import LiveModel
from ckptforge.hooks.ranks import Ranks
from ckptforge.hooks.runs import run_in
from ckptforge.hooks.saves import Contents, Save, Stamp
from ckptforge.hooks.submitter import submitter_for
from ckptforge.hooks.template import Every, Options, Template
from ckptforge.schemas.messages import listing
from ckptforge.schemas.training import Training
from ckptforge.storage import copies, locations

Listings = dict[int, dict[str, Stamp]]
_SUBMITTING_SECONDS, _CONVERTING_SECONDS = 60, 900


class Hook:
    """Only the constructor raises."""

    def __init__(self, client: Client | str | None, every: Every, options: Options) -> None:
        self.template = Template(options)
        self._client = client if isinstance(client, Client) else Client(client)
        self._stage = checked_stage(options["stage"]) if options.get("stage") else None
        self._max_held, self._wait = options.get("max_held"), options.get("wait", False)
        self._run_name, self._tokenizer = options.get("run"), options.get("tokenizer")
        seconds = options.get("wait_seconds")
        default_seconds = _CONVERTING_SECONDS if self._wait or self._stage else _SUBMITTING_SECONDS
        self._seconds = default_seconds if seconds is None else seconds
        _require(every == "end" or _is_count(every), '`every` is a number of saves, or "end".')
        _require(self._max_held is None or _is_count(self._max_held), "`max_held` is a number of checkpoints.")
        _require(isinstance(self._seconds, int | float) and self._seconds >= 0, "`wait_seconds` is a number.")
        _require(self._run_name is None or _is_name(self._run_name), "`run` is a name of up to 512 characters.")
        _require(self._tokenizer is None or _can_save(self._tokenizer), "`tokenizer` is a tokenizer or a processor.")
        self.every, self._saves = every, 0
        self._converted: set[Save] = set()
        self._holdings: dict[Path, int] = {}  # with the rank that uses each
        self._deliveries: list[Delivery] = []
        self._left_over: list[Hold] = []

    @property
    def jobs(self) -> list[Job]:
        return [delivery.job for delivery in self._deliveries if delivery.job]

    def live_model(self, module: Any, prefix: str, *tokenizers: Any) -> LiveModel | None:
        """`tokenizers` are whatever the framework has that may be one."""
        tokenizer = next(filter(_can_save, [self._tokenizer, *tokenizers]), None)
        return LiveModel.within(module, prefix, tokenizer, has_given_base=self.template.has_base)

    def begin(self, run_folder: Path, ranks: Ranks) -> None:
        """Take up what an earlier run left."""
        self._converted.clear()
        holding = run_folder / copies.HELD
        with logged(f"the checkpoints in {holding} are not taken up"):
            if ranks.local_rank == 0 and holding.exists():
                self._left_over = [hold for hold in holds_in(holding) if hold.ticket.rank == ranks.rank]
                submitter_for(holding, self._client, ranks.rank)
                self._holdings[holding] = ranks.rank

    def before_step(self, step: int) -> None:
        """Saving a step again rewrites its files in place. No rank can get that far before this one has gone on."""
        for hold in self._left_over:
            if hold.ticket.step == step:
                with logged(f"the earlier save of step {step} may be lost"):
                    hold.detach()

    def saved(self, save: Save, ranks: Ranks) -> None:
        self._saves += 1
        if self.every != "end" and self._saves % self.every == 0:
            self.convert(save, ranks)

    def convert(self, save: Save, ranks: Ranks) -> None:
        """Every rank takes part in each exchange whatever has gone wrong on it, or the others would wait for ever."""
        if save in self._converted:
            return
        self._converted.add(save)
        consequence = f"step {save.step} is not converted"
        with logged(consequence):
            origin = ranks.first((str(save.path), save.chosen_at))  # after which every rank has finished writing
            contents, hold = None, None
            with logged(consequence):
                contents = save.contents(with_live=ranks.rank == 0) if ranks.local_rank == 0 else Contents()
            gathered = ranks.gather(contents.stamps() if contents else None)
            if contents is None:
                return
            listings = {rank: files for rank, files in gathered.items() if files is not None}
            _require_all(gathered.keys() - listings.keys())
            held = False
            with logged(consequence):
                hold, held = self._hold(save, contents, origin, listings, ranks.rank), True
            # Until all have their links, no rank may go on to delete anything.
            failed = {rank for rank, has_held in ranks.gather(held).items() if not has_held}
            if hold and failed:
                hold.remove()
                _require_all(failed)
            elif hold:
                self._send(hold, sum(stamp.size for stamp in listings[ranks.rank].values()))

    def _hold(self, save: Save, contents: Contents, origin: object, listings: Listings, rank: int) -> Hold | None:
        """`origin` tells apart two runs whose files have the same sizes and times, as in a sweep."""
        keepers = _keepers(listings)
        names = [name for name, keeper in keepers.items() if (keeper if self._stage else 0) == rank]
        if rank != 0 and not names:
            return None
        own = [(name, listings[keeper][name]) for name, keeper in keepers.items() if save.is_part(name)]
        if not own:
            causes = "It was not saved to a local disk, or was rotated away in favour of an earlier run's higher steps."
            raise ConversionError("source_not_found", f"Nothing is at {save.path}. {causes}")
        if absent := [name for name in names if not (name in contents.added or (save.path.parent / name).exists())]:
            message = (
                f'Only other nodes have {listing(absent, 3)}. With no shared disk, give the hook stage="s3://...".'
            )
            raise ConversionError("incomplete_checkpoint", message)
        identity = origin, save.step, self._stage, self._run_name, self.template.text, own
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        label = f"{re.sub(r'[^A-Za-z0-9_-]', '_', str(save.step))[:64]}-{key}"
        folder = save.path.parent / copies.HELD / f"{label}-rank{rank}"
        submitter_for(folder.parent, self._client, rank)  # now, or it would take this hold for an earlier run's
        ticket = Ticket(key=key, step=save.step, rank=rank, created=time.time(), expected=list(keepers))
        ticket.stage = self._stage and locations.join(self._stage, label)
        if rank == 0:
            training = self._training(save, contents)
            copy, files = ticket.stage or str(folder), ticket.stage or str(folder / FILES)
            ticket.request = self.template.request(save, training, copy, files, key)
        return Hold.make(folder, save, names, contents.added, ticket)

    def _training(self, save: Save, contents: Contents) -> Training:
        written = (stamp.modified for name, stamp in contents.saved.items() if save.is_part(name))
        modified = save.chosen_at or max(written, default=time.time_ns())
        run = save.run or run_in(save.path.parent, save.step, modified)
        return Training(
            run=self._run_name or run.id,
            resumed_from=run.resumed_from,
            step=save.step,
            saved_at=datetime.fromtimestamp(modified / 1e9, UTC),
            checkpoint=str(save.path),
        )

    def _send(self, hold: Hold, save_bytes: int) -> None:
        holding, rank = hold.folder.parent, hold.ticket.rank
        submitter = submitter_for(holding, self._client, rank)
        submitter.exit_seconds = self._seconds
        self._holdings[holding] = rank
        if (delivery := submitter.add(self._client, hold)) not in self._deliveries:
            self._deliveries.append(delivery)
        submitter.make_room(rank, save_bytes, self._max_held)

    def finish(self) -> None:
        deadline = time.monotonic() + self._seconds
        for holding, rank in self._holdings.items():
            with logged("the wait for the last jobs is cut short"):
                left = round(max(0.0, deadline - time.monotonic()), 1)
                submitter_for(holding, self._client, rank).drain(left, results=self._wait)


def _keepers(listings: Listings) -> dict[str, int]:
    """For each file, the first rank that sees its newest version."""
    keepers: dict[str, int] = {}
    for rank, files in listings.items():
        for name, stamp in files.items():
            if name not in keepers or stamp > listings[keepers[name]][name]:
                keepers[name] = rank
    return dict(sorted(keepers.items()))


def _require_all(failed_ranks: set[int]) -> None:
    if failed_ranks:
        raise ConversionError("incomplete_checkpoint", f"The log of rank {min(failed_ranks)} says why.")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 512


def _can_save(value: object) -> bool:
    return hasattr(value, "save_pretrained")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ConversionError("invalid_recipe", message)
