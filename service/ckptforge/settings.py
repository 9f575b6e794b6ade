"""The `CKPTFORGE_*` environment variables."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)

from ckptforge.errors import ConversionError
from ckptforge.recipe.fields import Location, Size, as_bytes
from ckptforge.schemas.signatures import signing_key
from ckptforge.storage import Storage, locations
from ckptforge.storage.patience import Patience
from ckptforge.storage.roots import KeyRoots, NamedKey, Roots, resolve_root
from ckptforge.storage.s3_profiles import profiles_by_bucket

PREFIX = "CKPTFORGE_"
_LEAST_BUDGET = 4096


def _items(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _default_home() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/ckptforge"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "ckptforge"


_AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_Words = Annotated[list[str], BeforeValidator(_items)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    home: _AbsolutePath = Field(default_factory=_default_home)
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    output_root: Location | None = None
    read_roots: _Words | None = None
    write_roots: _Words | None = None
    keys_file: _AbsolutePath | None = None
    api_keys: Annotated[list[SecretStr], BeforeValidator(_items)] = Field(default_factory=list)
    webhook_secret: SecretStr | None = None
    webhook_hosts: _Words = Field(default_factory=list)
    s3_public_url: str | None = None
    memory_budget: Size = Field(128 * 2**20, ge=_LEAST_BUDGET)
    threads: int | None = Field(None, ge=1, le=4096)
    spread_bytes: Annotated[int, Field(ge=0), BeforeValidator(as_bytes)] = 2**30
    lease_seconds: float = Field(30, ge=1, le=86_400)
    max_attempts: int = Field(3, ge=1, le=100)
    retry_seconds: float = Field(5, ge=0, le=86_400)
    timeout_seconds: float = Field(86_400, gt=0, le=10**8)
    max_queued: int = Field(10_000, ge=1)
    retention_days: float = Field(90, gt=0, le=36_500)
    log_format: Literal["text", "json"] = "text"
    working_directory: Path = Field(default_factory=Path.cwd)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        profiles_by_bucket(environment)  # read where it is used, but a mistake should stop a server as it starts
        given = {name: environment.get(PREFIX + name.upper(), "").strip() for name in cls.model_fields}
        return cls.checked({name: value for name, value in given.items() if value})

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            finding = error.errors()[0]
            message = f"{PREFIX}{str(finding['loc'][0]).upper()}: {finding['msg'].removeprefix('Value error, ')}."
            raise ConversionError("invalid_setting", message) from None

    @field_validator("webhook_secret")
    @classmethod
    def _is_a_signing_key(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret:
            signing_key(secret.get_secret_value())
        return secret

    @field_validator("read_roots", "write_roots")
    @classmethod
    def _are_locations(cls, roots: list[str] | None) -> list[str] | None:
        try:
            Roots("", roots or ())
        except ConversionError as error:
            raise ValueError(error.message.rstrip(".")) from error
        return roots

    @property
    def outputs(self) -> str:
        return locations.normalize(self.output_root or str(self.home / "outputs"))

    @property
    def database(self) -> str:
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.home / 'ledger.db'}"

    @property
    def keys_path(self) -> Path:
        return self.keys_file or self.home / "keys.yaml"

    @property
    def has_keys_file(self) -> bool:
        return bool(self.keys_file) or os.path.lexists(self.keys_path)

    def outputs_of(self, key: NamedKey | None) -> str:
        """Where jobs with no output write. A named key has a folder of its own."""
        return locations.join(self.outputs, key.name) if key else self.outputs

    def readable(self, key: NamedKey | None = None) -> Roots:
        return self._roots("read_roots", [str(self.working_directory), self.outputs, "hf://"], key)

    def writable(self, key: NamedKey | None = None) -> Roots:
        return self._roots("write_roots", [str(self.working_directory), self.outputs], key)

    def _roots(self, kind: Literal["read_roots", "write_roots"], default: list[str], key: NamedKey | None) -> Roots:
        given = getattr(self, kind)
        service = Roots(PREFIX + kind.upper(), given or default)
        if key is None:
            return service
        closed = [] if key.admin else [resolve_root(self.outputs)]
        listed = getattr(key, kind)
        if listed is None:
            listed = [root for root in given or default if resolve_root(root) not in closed]
            listed += filter(service.holding, key.write_roots or ())  # its own, even if another key has them too
            closed += key.others_roots
        name = f"the {kind} of the key {key.name}"
        return KeyRoots(name, [*listed, self.outputs_of(key)], closed, service if given else None)

    def storage(self, key: NamedKey | None, *, patient: bool = False) -> Storage:
        """A job's storage, which keeps to its key's roots. Only the job itself waits out a store's outage."""
        return Storage(self.readable(key), self.writable(key), Patience(short=not patient))


def memory_budget_or_default(budget: int | str | None) -> int:
    budget = os.environ.get(f"{PREFIX}MEMORY_BUDGET") if budget is None else budget
    return Settings.checked({} if budget in (None, "") else {"memory_budget": budget}).memory_budget


def threads_from_environment() -> int | None:
    return Settings.checked({"threads": os.environ.get(f"{PREFIX}THREADS", "").strip() or None}).threads


def spread_bytes_from_environment() -> int:
    given = os.environ.get(f"{PREFIX}SPREAD_BYTES", "").strip()
    return Settings.checked({"spread_bytes": given} if given else {}).spread_bytes
