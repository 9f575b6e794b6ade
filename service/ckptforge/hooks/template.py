"""A hook's options, and the request that they make for each save."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from ckptforge.errors import ConversionError
from ckptforge.hooks.delivery import SAVE_LABEL
from ckptforge.hooks.saves import Save
from ckptforge.jobs import Device, JobRequest
from ckptforge.recipe import Recipe
from ckptforge.recipe.validation import validate
from ckptforge.text import did_you_mean, parse_json_object


class Options(TypedDict, total=False):
    source: Mapping[str, Any]
    steps: Sequence[Mapping[str, Any]]
    output: Mapping[str, Any] | str | Path
    verify: Sequence[str]
    device: Device
    metadata: Mapping[str, str | bool | int | float]
    webhook_url: str
    timeout_seconds: float
    stage: str
    max_held: int
    wait: bool
    wait_seconds: float


Every = int | Literal["end"]
_RECIPE_FIELDS = ("source", "steps", "output", "verify")
_REQUEST_FIELDS = ("device", "metadata", "webhook_url", "timeout_seconds")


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
        recipe = Recipe.parse({**written, "source": {**source, "uri": "/"}})
        self._may_replace = "if_exists" not in recipe.output.model_fields_set
        rest = {name: options[name] for name in _REQUEST_FIELDS if options.get(name)}
        rest["metadata"] = {**rest.get("metadata", {}), "step": 0, SAVE_LABEL: ""}
        self.text = validate(JobRequest, {"recipe": recipe.absolute(), **rest}).model_dump_json()

    def request(self, save: Save, uri: str, key: str) -> dict[str, Any]:
        """Arguments for `Client.submit`. `uri` is where the workers find the save."""
        request: dict[str, Any] = json.loads(self.text)
        recipe, output = request["recipe"], request["recipe"]["output"]
        recipe["source"]["uri"] = uri
        _merge_adapter(recipe, save.root / "adapter_config.json")
        if output["uri"]:
            if self._may_replace and (save.resumed or "{step}" not in output["uri"]) and _can_replace(recipe):
                output["if_exists"] = "replace"
            output["uri"] = output["uri"].replace("{step}", str(save.step))
        request["metadata"] |= {"step": save.step, SAVE_LABEL: key}
        return request


def _can_replace(recipe: dict[str, Any]) -> bool:
    return not (recipe["output"]["uri"].startswith("s3://") and {"readback", "forward"} & set(recipe["verify"]))


def _merge_adapter(recipe: dict[str, Any], config_file: Path) -> None:
    """A PEFT run saves only its adapter. Unless that is what is wanted, it is merged into its base first."""
    source = recipe["source"]
    if not config_file.is_file() or source["trainable_only"] or recipe["output"]["format"] == "peft":
        return
    merge = next((step for step in recipe["steps"] if step["op"] == "merge_lora" and not step["adapter"]), None)
    if merge is None:
        recipe["steps"].insert(0, merge := {"op": "merge_lora"})
    recipe["source"], merge["adapter"] = source.pop("base") or _base_of(config_file), source


def _base_of(config_file: Path) -> str:
    config = parse_json_object(config_file.read_bytes(), str(config_file))
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    if name and Path(name).exists():
        return str(Path(name).absolute())
    if name.count("/") == 1 and not name.startswith(("/", ".", "~")):
        return f"hf://{name}@{revision}" if revision else f"hf://{name}"
    message = f"The adapter's base is {name!r}, which is neither a folder nor owner/name on the Hub."
    raise ConversionError("source_not_found", f'{message} Give the hook source={{"base": ...}}.')
