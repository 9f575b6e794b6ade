"""A hook's options, and the request that they make for each save."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from ckptforge.errors import ConversionError
from ckptforge.hooks.delivery import SAVE_LABEL
from ckptforge.hooks.origins import named_base
from ckptforge.hooks.quantized import dequantize_step
from ckptforge.hooks.saves import Save
from ckptforge.recipe import Recipe
from ckptforge.recipe.numbering import JOB_ID, STEP, require_well_typed
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas.documents import parse_json_object
from ckptforge.schemas.jobs import Device
from ckptforge.schemas.messages import did_you_mean
from ckptforge.schemas.training import Training
from ckptforge.storage import locations
from ckptforge.storage.file_names import ADAPTER_CONFIG


class Options(TypedDict, total=False):
    source: Mapping[str, Any]
    steps: Sequence[Mapping[str, Any]]
    output: Mapping[str, Any] | str | Path
    verify: Sequence[str]
    allow: Sequence[str]
    device: Device
    metadata: Mapping[str, str | bool | int | float]
    webhook_url: str
    timeout_seconds: float
    run: str
    tokenizer: Any
    stage: str
    max_held: int
    wait: bool
    wait_seconds: float


Every = int | Literal["end"]
_RECIPE_FIELDS = ("source", "steps", "output", "verify", "allow")
_REQUEST_FIELDS = ("device", "metadata", "webhook_url", "timeout_seconds")
_ANY_SAVE = {"run": "any", "step": 0, "saved_at": 0}


class Template:
    """Checked when it is made, so that a typo shows before training starts and not at the first save."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            hint = did_you_mean(name, Options.__annotations__)
            raise ConversionError("invalid_recipe", f"A hook has no option {name!r}.{hint}")
        source = options.get("source") or {}
        if not isinstance(source, Mapping) or "uri" in source:
            message = 'The source is the checkpoint that was saved, so `source` takes other fields: {"base": ...}.'
            raise ConversionError("invalid_recipe", message)
        written = {name: options[name] for name in _RECIPE_FIELDS if options.get(name)}
        recipe = Recipe.parse({**written, "source": {**source, "uri": "/"}, "training": _ANY_SAVE})
        self._may_replace = "if_exists" not in recipe.output.model_fields_set
        rest = {name: options[name] for name in _REQUEST_FIELDS if options.get(name)}
        rest["metadata"] = {"run": "", **rest.get("metadata", {}), "step": 0, SAVE_LABEL: ""}
        self.text = validate(JobRequest, {"recipe": recipe.absolute(), **rest}).model_dump_json()
        uri = recipe.output.uri
        require_well_typed(uri)
        self.has_one_output = uri is not None and STEP not in uri and JOB_ID not in uri
        self.has_base = recipe.source.base is not None
        self.stripped_prefix = "".join(step.prefix for step in recipe.steps if step.op == "strip_prefix")

    def request(self, save: Save, training: Training, copy: str, files: str, key: str) -> dict[str, Any]:
        """Arguments for `Client.submit`. The workers find the save in the folder `files`, which is within `copy`."""
        request: dict[str, Any] = json.loads(self.text)
        recipe, output, labels = request["recipe"], request["recipe"]["output"], request["metadata"]
        recipe["source"]["uri"] = locations.join(files, save.path.name)
        recipe["training"] = training.model_dump(mode="json")
        _merge_adapter(recipe, save)
        if output["uri"]:
            if self._may_replace:
                output["if_exists"] = "own_run"
            output["uri"] = output["uri"].replace(STEP, str(save.step))
        labels |= {"run": training.run if labels["run"] == "" else labels["run"], "step": save.step, SAVE_LABEL: key}
        return request | {"temporary_copy": copy}


def _merge_adapter(recipe: dict[str, Any], save: Save) -> None:
    """Unless a PEFT run's adapter is what is wanted, it is merged before the other steps."""
    source, steps, live = recipe["source"], recipe["steps"], save.live
    config_file = save.described_in / ADAPTER_CONFIG
    has_adapter = live.has_adapter if live else config_file.is_file()
    wants_adapter = recipe["output"]["format"] == "peft"
    if live and has_adapter and wants_adapter:
        live.require_adapter_is_all(save.described_in)
    if not has_adapter or source["trainable_only"] or wants_adapter:
        return
    is_nested = bool(live and live.is_nested)
    merge = next((step for step in steps if step["op"] == "merge_lora" and not step["adapter"]), None)
    if merge is None:
        earlier = ("dequantize", "strip_prefix") if is_nested else ("dequantize",)
        after = [place for place, step in enumerate(steps, 1) if step["op"] in earlier]
        steps.insert(max(after, default=0), merge := {"op": "merge_lora"})
    if live and save.described_beside:  # the checkpoint has all of the model's adapters
        merge["adapter_name"] = merge.get("adapter_name") or live.adapter_name
    given, base = source["base"], ""
    if not is_nested:
        base = given["uri"] if given else live.base if live else _recorded_base(config_file)
        recipe["source"], merge["adapter"] = source.pop("base") or base, source
    has_own_step = any(step["op"] == "dequantize" for step in steps)
    if not has_own_step and (dequantize := dequantize_step(live, base, is_given=bool(given))):
        steps.insert(steps.index(merge) if is_nested else 0, dequantize)


def _recorded_base(config_file: Path) -> str:
    config = parse_json_object(config_file.read_bytes(), str(config_file))
    return named_base(str(config.get("base_model_name_or_path") or ""), config.get("revision"))
