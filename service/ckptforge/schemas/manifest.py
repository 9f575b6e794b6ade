"""The record that marks an output as finished, and the plan that a dry run gives instead."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ckptforge.errors import ConversionError
from ckptforge.schemas.documents import parse_json_object, with_texts
from ckptforge.schemas.messages import listing
from ckptforge.schemas.training import Training
from ckptforge.version import __version__

FORMAT_VERSION = 1


class Record(BaseModel):
    """Keys that a later release adds are kept, not refused."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @field_validator("*")
    @classmethod
    def _can_be_written_as_json(cls, value: Any) -> Any:
        """A report may quote a checkpoint's own names, and those need not be valid Unicode."""
        return with_texts(value, lambda text: text.encode(errors="backslashreplace").decode())


class SourceFile(Record):
    uri: str
    size: int
    version: str
    """An ETag, a modification time in nanoseconds, or a Hub commit."""


class PlannedFile(Record):
    name: str
    size: int


class WrittenFile(PlannedFile):
    sha256: str


class StepReport(Record):
    """What one step did. In the lists of names, layer numbers are folded."""

    op: str
    summary: str
    added: list[str] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)
    changed: list[str] = Field(default_factory=list)
    renamed: list[str] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)
    """Side files that it changed."""
    details: dict[str, Any] = Field(default_factory=dict)


class LineageEntry(Record):
    op: Literal["merge_lora", "unmerge_lora"]
    sha256: str
    """Of the adapter's content, wherever and however it was stored."""
    adapter: str
    scale: float = 1.0


class TrainingRecord(Training):
    model_config = ConfigDict(extra="allow")


class ModelSummary(Record):
    tensors: int
    parameters: int
    bytes_by_dtype: dict[str, int]
    bytes_by_module: dict[str, int]
    left_out: list[str] = Field(default_factory=list)
    """Tied names that are not written, since loaders tie them again. They are not counted."""


class LoadCheck(Record):
    """Whether the output was found to load whole. In the lists of names, layer numbers are folded."""

    model_class: str | None = None
    """The transformers class that it was checked as."""
    reason: str | None = None
    """Why it could not be checked."""
    excused: list[str] = Field(default_factory=list)
    """What the class needs and the recipe left out or reshaped on purpose."""
    unused: list[str] = Field(default_factory=list)
    """What is written and the class does not use."""

    def __str__(self) -> str:
        if self.model_class is None:
            return f"not checked: {self.reason}"
        exceptions = f", but for {listing(self.excused, 3)}, as the recipe asks" if self.excused else ""
        return f"loads whole as {self.model_class}{exceptions}"


class Quantization(Record):
    """What quantizing lost. A weight's relative error is the norm of its change over its own norm."""

    scheme: str
    tensors: int
    """How many weights this job quantized."""
    mean_relative_error: float
    worst_relative_error: float
    worst_tensor: str

    def __str__(self) -> str:
        errors = f"{self.mean_relative_error:.2%} on average, {self.worst_relative_error:.2%} in {self.worst_tensor}"
        return f"{self.scheme}, with a relative error of {errors}"


class Stats(Record):
    bytes_read: int
    bytes_written: int
    seconds: float
    peak_memory: int
    """The most resident memory that the process has held, in bytes."""
    device: str


class Estimate(Record):
    bytes_read: int
    bytes_written: int
    peak_memory: int


class Outcome(Record):
    format_version: int = FORMAT_VERSION
    tool_version: str = __version__
    recipe: dict[str, Any]
    """With defaults and the resolved tag filled in."""
    source_format: str
    sources: list[SourceFile]
    steps: list[StepReport]
    lineage: list[LineageEntry]
    warnings: list[str]
    model: ModelSummary
    check: LoadCheck | None = None


class Plan(Outcome):
    """What a conversion would do."""

    dry_run: Literal[True] = True
    files: list[PlannedFile]
    stats: Estimate


class Manifest(Outcome):
    """What a conversion did."""

    job_id: str | None = None
    training: TrainingRecord | None = None
    """The run and step that a training hook converted."""
    quantization: Quantization | None = None
    files: list[WrittenFile]
    attempt: str | None = None
    """Tells this output from every other that is written to the same place."""
    stamps: dict[str, str] = Field(default_factory=dict)
    """For each file, what shows without reading it that nothing has been saved over it."""
    stats: Stats

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        document = parse_json_object(data, where)
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConversionError("unsupported_format", f"{where} comes from a newer ckptforge. Upgrade to read it.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ConversionError("corrupt_checkpoint", f"{where} is not a valid manifest: see {field}.") from error

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"
