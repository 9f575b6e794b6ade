"""Which training step a recipe converts: `{step}` in its output, and `checkpoint: all`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe.recipe import Recipe
from ckptforge.recipe.runs import choose_save, is_tracked, read_pointer, run_in, saves_in, step_in, tags_in
from ckptforge.recipe.source import Source
from ckptforge.recipe.steps.lora import MergeLora
from ckptforge.recipe.validation import Fault, InvalidDocument
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder, Storage, locations
from ckptforge.storage.file_names import DEEPSPEED_POINTERS

STEP, JOB_ID = "{step}", "{job_id}"
_LIKE_A_PLACEHOLDER = re.compile(r"\{+[^{}/]*(?:step|job|run|epoch)[^{}/]*\}+", re.IGNORECASE)


def require_well_typed(uri: str | None) -> None:
    """Of an output. A slip would become a folder's name, in which each save may take the place of the last."""
    if slips := [found for found in _LIKE_A_PLACEHOLDER.findall(uri or "") if found not in (STEP, JOB_ID)]:
        raise InvalidDocument([Fault(("output", "uri"), f"Only {STEP} and {JOB_ID} are filled in, not {slips[0]}.")])
    if (name := locations.name(uri or "")) != name.strip():
        raise InvalidDocument([Fault(("output", "uri"), f"The name {name!r} starts or ends with a space.")])


def known_step(recipe: Mapping[str, Any]) -> int | str | None:
    """Of a recipe as it is stored, without opening anything."""
    if training := recipe.get("training"):
        step: int | str = training["step"]
        return step
    steps = _steps_named(recipe)
    return steps.pop() if len(steps) == 1 else None


def wants_every_save(recipe: Recipe) -> bool:
    return any(source.checkpoint == "all" for source in _trained(recipe))


def with_step_filled_in(recipe: Recipe, storage: Storage) -> Recipe:
    """A save that was looked up for its number is also pinned, so that the job reads the one that it is named after."""
    if wants_every_save(recipe):
        advice = "Use `ckptforge submit`, `Client.submit_batch` or POST /v1/batches."
        raise ConversionError("invalid_recipe", f"`checkpoint: all` makes a batch of jobs, not one. {advice}")
    require_well_typed(recipe.output.uri)
    if STEP not in (recipe.output.uri or ""):
        return recipe
    if recipe.training is None:
        is_named = bool(_steps_named(recipe.model_dump()))
        recipe = _with_trained(recipe, lambda it: it if is_named and it.checkpoint != "latest" else _pin(it, storage))
    if (step := known_step(recipe.model_dump())) is None:
        steps = sorted(_steps_named(recipe.model_dump()))
        why = f"its inputs are of steps {listing(map(str, steps))}" if steps else "the source does not tell its step"
        advice = "Write the number there." if steps else "Give `checkpoint`, or write the number there."
        raise InvalidDocument([Fault(("output", "uri"), f"It holds {STEP}, but {why}. {advice}")])
    return _at_step(recipe, step)


def one_for_each_save(recipe: Recipe, storage: Storage) -> dict[int, Recipe]:
    """By step, in order."""
    runs = [source for source in _trained(recipe) if source.checkpoint == "all"]
    if len(runs) != 1:
        message = "In a batch, either the source or one adapter of `merge_lora` says `checkpoint: all`."
        raise ConversionError("invalid_recipe", message)
    require_well_typed(recipe.output.uri)
    if (uri := recipe.output.uri) and STEP not in uri and JOB_ID not in uri:
        message = f"Every checkpoint would go to the same place. Put {STEP} in it."
        raise InvalidDocument([Fault(("output", "uri"), message)])
    if recipe.training:
        raise ConversionError("invalid_recipe", "training: It describes one save, so a batch cannot have it.")

    def reading(choice: Mapping[str, Any]) -> Recipe:
        return _with_trained(recipe, lambda it: it.model_copy(update=choice) if it.checkpoint == "all" else it)

    return {step: _at_step(reading(choice), step) for step, choice in _choices(runs[0], storage).items()}


def _choices(run: Source, storage: Storage) -> dict[int, dict[str, Any]]:
    """For each step, the fields that make the source read it."""
    found = storage.locate(run.uri)
    if isinstance(found, Folder) and (folder := run_in(found)) and (saves := saves_in(folder)):
        latest = choose_save(found, run.model_copy(update={"checkpoint": "latest"}))[1].checkpoint
        return {step: {"checkpoint": step} for step in saves if not isinstance(latest, int) or step <= latest}
    if isinstance(found, Folder) and not run.tag and (tags := tags_in(found)):
        return {step: {"checkpoint": None, "tag": tag} for step, tag in tags.items()}
    message = f"{found.uri} holds no checkpoint-N or global_stepN folders, nor any like them."
    raise ConversionError("source_not_found", f"{message} Give the run's folder.")


def _pin(source: Source, storage: Storage) -> Source:
    is_chosen = isinstance(source.checkpoint, int) or (source.tag and source.checkpoint is None)
    if is_chosen or (folder := storage.folder(source.uri)) is None:
        return source
    if source.checkpoint == "latest" or is_tracked(folder):
        return choose_save(folder, source)[1]
    tag = read_pointer(folder, DEEPSPEED_POINTERS[0])
    return source.model_copy(update={"tag": tag}) if tag in tags_in(folder).values() else source


def _steps_named(recipe: Mapping[str, Any]) -> set[int]:
    adapters = (step["adapter"] for step in recipe["steps"] if step["op"] == "merge_lora" and step.get("adapter"))
    return {step for source in (recipe["source"], *adapters) if (step := _step_named(source)) is not None}


def _step_named(source: Mapping[str, Any]) -> int | None:
    if (chosen := source.get("checkpoint")) is not None:
        return chosen if isinstance(chosen, int) else None
    names = [source.get("tag") or "", *reversed(source["uri"].split("/")[-2:])]  # also a file or folder in a save
    return next((step for name in names if (step := step_in(name)) is not None), None)


def _trained(recipe: Recipe) -> list[Source]:
    """The inputs that can be a run's save."""
    return [recipe.source, *(step.adapter for step in recipe.steps if isinstance(step, MergeLora) and step.adapter)]


def _with_trained(recipe: Recipe, change: Callable[[Source], Source]) -> Recipe:
    steps = [
        step.model_copy(update={"adapter": change(step.adapter)})
        if isinstance(step, MergeLora) and step.adapter
        else step
        for step in recipe.steps
    ]
    return recipe.model_copy(update={"source": change(recipe.source), "steps": steps})


def _at_step(recipe: Recipe, step: int | str) -> Recipe:
    uri = recipe.output.uri and recipe.output.uri.replace(STEP, str(step))
    return recipe.model_copy(update={"output": recipe.output.model_copy(update={"uri": uri})})
