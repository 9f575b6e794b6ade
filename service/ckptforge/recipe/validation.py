"""Pydantic's findings, said in the words of the document that the user wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ckptforge.errors import ConversionError
from ckptforge.recipe.documents import check_document
from ckptforge.recipe.steps.catalog import STEP_BY_OP
from ckptforge.schemas.messages import did_you_mean

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Fault:
    path: tuple[str | int, ...]
    detail: str

    @property
    def pointer(self) -> str:
        return "".join("/" + str(part).replace("~", "~0").replace("/", "~1") for part in self.path)

    def __str__(self) -> str:
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path).lstrip(".")
        return f"{where}: {self.detail}" if where else self.detail


class InvalidDocument(ConversionError):
    """A refusal that also says which fields are at fault."""

    def __init__(self, faults: list[Fault], code: str = "invalid_recipe") -> None:
        super().__init__(code, " ".join(map(str, faults[:5])))
        self.args = (faults, code)
        self.faults = faults


@contextmanager
def within_field(*path: str | int) -> Iterator[None]:
    """The faults that are found within lie in this field of a larger document."""
    try:
        yield
    except InvalidDocument as error:
        raise InvalidDocument([Fault(path + fault.path, fault.detail) for fault in error.faults], error.code) from None


@contextmanager
def about_field(*path: str | int) -> Iterator[None]:
    """Whatever is refused within names this field as its cause."""
    try:
        yield
    except ConversionError as error:
        raise InvalidDocument([Fault(path, error.message)], error.code) from None


def validate(model: type[M], document: Any) -> M:
    check_document(document)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        faults = [_explain(model, finding) for finding in error.errors(include_url=False)[:50]]
        raise InvalidDocument(list(dict.fromkeys(faults))) from None


def _explain(root: type[BaseModel], finding: ErrorDetails) -> Fault:
    path, owner = _locate(root, finding["loc"])
    match finding["type"]:
        case "extra_forbidden":
            known = ", ".join(owner.model_fields)
            detail = "Unknown key." + (did_you_mean(str(path[-1]), owner.model_fields) or f" Known keys: {known}.")
        case "union_tag_invalid":
            op = str(finding.get("ctx", {}).get("tag"))[:100]
            detail = f"Unknown op {op!r}." + (did_you_mean(op, STEP_BY_OP) or f" Known: {', '.join(STEP_BY_OP)}.")
        case "union_tag_not_found":
            detail = "A step needs an `op`."
        case "missing":
            detail = "This is required."
        case "model_type" | "model_attributes_type" | "dict_type":
            detail = "Expected a mapping of keys to values."
        case "string_type" if isinstance(finding["input"], bool | float):
            detail = "Expected text. Put the value in quotes."
        case _:
            detail = finding["msg"].removeprefix("Value error, ").rstrip(".") + "."
    return Fault(path, detail)


def _locate(model: type[BaseModel], location: tuple[str | int, ...]) -> tuple[tuple[str | int, ...], type[BaseModel]]:
    """The path without pydantic's own labels for union members, and the innermost model on it."""
    path: list[str | int] = []
    in_plain_field = False
    for part in location:
        if isinstance(part, int):
            path.append(part)
        elif part in STEP_BY_OP and path[-2:-1] == ["steps"]:
            model = STEP_BY_OP[part]
        elif not in_plain_field:
            path.append(part)
            field = model.model_fields.get(part)
            inner = next(_models_in(field.annotation), None) if field else None
            model, in_plain_field = inner or model, inner is None
    return tuple(path), model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
