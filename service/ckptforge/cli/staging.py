"""`submit --stage`: a recipe's local inputs, copied to a bucket."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from ckptforge.cli.installation import workers_part
from ckptforge.cli.terminal import note, progress_bar
from ckptforge.client.staging import Stage, checked_stage
from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.recipe.recipe import with_each_model
from ckptforge.recipe.source import Source
from ckptforge.schemas.fields import Model
from ckptforge.schemas.progress import Progress
from ckptforge.storage import Storage, locations
from ckptforge.storage.reading import chunks
from ckptforge.storage.store import Entry


class StagedInputs:
    """Each input is opened here first, so that one which the service would refuse is not uploaded."""

    def __init__(self, recipe: Recipe, stage: str, idempotency_key: str | None) -> None:
        stage, recipe = checked_stage(stage), recipe.absolute()
        self._may_be_in_use = idempotency_key is not None
        self._exists = False
        self._files: dict[str, Entry] = {}
        self._inputs = 0
        places: list[dict[str, str]] = []
        try:
            with_each_model(recipe, lambda model, field: places.append(self._staged(model, field)))
        except OSError as error:
            raise ConversionError("access_denied", f"Could not read {error.filename}: {error.strerror}.") from error
        name = self._digest(idempotency_key, recipe) if idempotency_key else uuid4().hex
        self.uri = locations.join(stage, name[:24])
        self._stage = Stage(self.uri, Storage())
        located = ({field: f"{self.uri}/{name}" for field, name in place.items()} for place in places)
        self.recipe = with_each_model(recipe, lambda *_: next(located))
        self.temporary_copy = self.uri if self._files else None

    def _digest(self, idempotency_key: str, recipe: Recipe) -> str:
        """A repeat has to name the same place, or it would be another request. Nothing else may write over it."""
        sizes = {name: entry.size for name, entry in self._files.items()}
        digest = hashlib.sha256(ascii((idempotency_key, recipe.model_dump(mode="json"), sizes)).encode())
        for entry in self._files.values():
            for chunk in chunks(Storage().open(entry)):
                digest.update(chunk)
        return digest.hexdigest()

    def _staged(self, model: Model, field: str) -> dict[str, str]:
        if isinstance(model, Source) and locations.scheme(model.uri) == "file":
            files = workers_part("inputs", "--stage, which opens each input first,").files_of(model, field == "base")
            return {"uri": self._place(Path(model.uri), files)}
        if (config := getattr(model, "adapter_config", None)) and locations.scheme(config) == "file":
            return {"adapter_config": self._place(Path(config), {Path(config)})}
        return {}

    def _place(self, location: Path, files: set[Path]) -> str:
        """Where in the copy `location` will be. Its folder keeps its name, which may be a tag or hold a step."""
        self._inputs += 1
        top = Path(os.path.commonpath([location, *(file.parent for file in files)])).parent
        for path in sorted(files):
            self._files[f"{self._inputs}/{path.relative_to(top).as_posix()}"] = Storage().require_file(str(path)).entry
        return f"{self._inputs}/{location.relative_to(top).as_posix()}"

    @contextmanager
    def uploaded(self) -> Iterator[None]:
        """Submit inside this. What is sure to have no job is removed again."""
        is_whole = False
        try:
            self._upload()
            is_whole = True
            yield
        except BaseException as error:
            is_refusal = isinstance(error, ConversionError) and not error.retryable
            if (is_refusal or not is_whole) and not self._may_be_in_use:
                self.remove()
            self.say_if_kept()
            raise

    def say_if_kept(self) -> None:
        if self._exists:
            note(f"The staged copy stays in {self.uri} until a job that reads it has succeeded.")

    def _upload(self) -> None:
        there = self._stage.names() if self._may_be_in_use else set()  # a job may be reading those
        self._exists = bool(there)
        missing = {name: entry for name, entry in self._files.items() if name not in there}
        done, total = 0, sum(entry.size for entry in missing.values())
        with progress_bar() as show:

            def count(size: int) -> None:
                nonlocal done
                done += size
                show(Progress("writing", done, total))

            for name, entry in missing.items():
                self._stage.upload(entry, name, count)
                self._exists = True

    def remove(self) -> None:
        try:
            if self._exists:
                self._stage.remove()
            self._exists = False
        except ConversionError as error:
            note(f"warning: {error.message}")
