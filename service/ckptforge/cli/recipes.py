"""The arguments that describe a conversion, and the recipe that they make."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import did_you_mean

if TYPE_CHECKING:
    from ckptforge.recipe import Recipe

Base = Annotated[str | None, Option("--base", help="A model that gives what the checkpoint left out.")]
CheckpointNumber = Annotated[
    str | None, Option("--checkpoint", metavar="N|latest|all", help="In a run folder: which. `all` is for submit.")
]
Tag = Annotated[str | None, Option("--tag", "-t", help="The DeepSpeed tag. Default: the one that `latest` names.")]
Key = Annotated[str | None, Option("--key", help="The state dict's dotted key in a wrapper.")]
Weights = Annotated[str | None, Option("--weights", metavar="master|module", help="Which of DeepSpeed's copies.")]
TrainableOnly = Annotated[
    bool, Option("--trainable-only", "--exclude_frozen_parameters", help="Leave frozen tensors out.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and write nothing.")]

_SOURCE_FIELDS = ("base", "checkpoint", "tag", "key", "weights", "trainable_only")


def _recipe_parameters(
    source: Annotated[str | None, Argument(help="A checkpoint: a path, s3:// or hf://.", show_default=False)] = None,
    output: Annotated[
        str | None,
        Argument(help="A folder, one .safetensors, .pt or .gguf file, or hf://owner/name.", show_default=False),
    ] = None,
    recipe: Annotated[str | None, Option(metavar="FILE", help="A JSON or YAML recipe; - for stdin.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: as stored.")] = None,
    lora: Annotated[list[str] | None, Option(metavar="ADAPTER", help="Merge this adapter. May be repeated.")] = None,
    step: Annotated[list[str] | None, Option(metavar="JSON", help="A step, run after --lora. May be repeated.")] = None,
    dequantize: Annotated[bool, Option("--dequantize", help="First turn quantized weights into plain ones.")] = False,
    quantize: Annotated[
        str | None,
        Option(metavar="SCHEME_OR_TYPE", help="fp8_dynamic, fp8_block or nf4; or for GGUF q8_0, q4_0 or q4_k_m."),
    ] = None,
    base: Base = None,
    checkpoint: CheckpointNumber = None,
    tag: Tag = None,
    key: Key = None,
    weights: Weights = None,
    trainable_only: TrainableOnly = False,
    format: Annotated[str | None, Option(metavar="safetensors|torch|peft|gguf", help="Default: safetensors.")] = None,
    safe_serialization: Annotated[
        bool, Option("--safe_serialization", help="The default; kept for zero_to_fp32.py.")
    ] = False,
    max_shard_size: Annotated[
        str | None,
        Option("--max-shard-size", "--max_shard_size", metavar="SIZE", help="Default: 5GB; none for one file."),
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Replace an earlier ckptforge output.")] = False,
    public: Annotated[bool, Option("--public", help="For hf://: let the repository be public.")] = False,
    verify: Annotated[list[str] | None, Option(metavar="CHECK", help="finite, readback or forward.")] = None,
    allow: Annotated[list[str] | None, Option(metavar="CODE", help="Override the refusal that names it.")] = None,
) -> None:
    """Only its signature is used."""


def takes_recipe(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the parameters above. Its own first parameter receives them all, by name."""
    shared = inspect.signature(_recipe_parameters).parameters
    parameters = [*shared.values(), *list(inspect.signature(command).parameters.values())[1:]]

    @wraps(command)
    def run(**given: Any) -> None:
        arguments = {name: given.pop(name) for name in shared}
        command(arguments, **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def build_recipe(given: dict[str, Any]) -> "Recipe":
    """`given` holds a command's parameters by name. They override a recipe file, and add to its steps."""
    from ckptforge.recipe import Recipe
    from ckptforge.recipe.documents import parse_document

    if not given["recipe"] and not given["source"]:
        raise ConversionError("invalid_recipe", "Give SOURCE and OUTPUT, or --recipe. --help has examples.")
    document = parse_document(_read(given["recipe"])) if given["recipe"] else {}
    if not isinstance(document, dict):
        raise ConversionError("invalid_recipe", "A recipe is a mapping with `source`, `steps` and `output`.")
    _override(document, "source", {"uri": given["source"], **{name: given[name] for name in _SOURCE_FIELDS}})
    output = {
        "uri": given["output"],
        "dtype": given["dtype"],
        "format": given["format"] or (given["safe_serialization"] and "safetensors"),
        "max_shard_size": given["max_shard_size"],
        "if_exists": given["replace"] and "replace",
    }
    _override(document, "output", output)
    if given["public"]:
        _set(document, "output", {"private": False})
    if str(given["max_shard_size"]).lower() in ("none", "null") and given["max_shard_size"]:
        document["output"]["max_shard_size"] = None
    steps = [{"op": "merge_lora", "adapter": adapter} for adapter in given["lora"] or ()]
    _extend(document, "steps", steps + [parse_document(step) for step in given["step"] or ()])
    if given["dequantize"]:
        later = document.pop("steps", None) or []
        document["steps"] = [{"op": "dequantize"}, *(later if isinstance(later, list) else [later])]
    if given["quantize"]:
        _quantize(document, given["quantize"].lower(), given["format"])
    for section in ("verify", "allow"):
        _extend(document, section, [word.strip() for words in given[section] or () for word in words.split(",")])
    return Recipe.parse(document)


def _quantize(document: dict[str, Any], name: str, format: str | None) -> None:
    from ckptforge.recipe.output import GgufQuantization
    from ckptforge.recipe.steps.quantization import SchemeName

    schemes, types = get_args(SchemeName), get_args(GgufQuantization)
    if name in schemes:
        _extend(document, "steps", [{"op": "quantize", "scheme": name}])
    elif name in types:
        _override(document, "output", {"format": format or "gguf", "quantization": name})
    else:
        message = f"--quantize takes {', '.join(schemes)}, or for GGUF {', '.join(types)}; not {name!r}."
        raise ConversionError("invalid_recipe", message + did_you_mean(name, [*schemes, *types]))


def _override(document: dict[str, Any], section: str, values: dict[str, Any]) -> None:
    if chosen := {name: value for name, value in values.items() if value}:
        _set(document, section, chosen)


def _set(document: dict[str, Any], section: str, values: dict[str, Any]) -> None:
    written = document.get(section) or {}
    document[section] = {**(written if isinstance(written, dict) else {"uri": written}), **values}


def _extend(document: dict[str, Any], section: str, items: list[Any]) -> None:
    if items:
        written = document.get(section) or []
        document[section] = [*(written if isinstance(written, list) else [written]), *items]


def _read(file: str) -> bytes:
    try:
        if file == "-":
            return sys.stdin.buffer.read(limits.RECIPE_BYTES + 1)
        with Path(file).expanduser().open("rb") as stream:
            return stream.read(limits.RECIPE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConversionError("invalid_recipe", f"Could not read the recipe {file}: {reason}.") from error
