"""Who is asking, and whose jobs they see."""

import hashlib
from dataclasses import dataclass, field

from ckptforge.storage.roots import NamedKey


def digest_of(api_key: str) -> bytes:
    return hashlib.sha256(api_key.encode(errors="replace")).digest()


@dataclass(frozen=True)
class Caller:
    digest: bytes = field(repr=False)  # of its API key; empty where the service has no keys
    key: NamedKey | None = None

    @property
    def only_owner(self) -> str | None:
        """The one owner whose jobs it sees. None if it sees all."""
        return self.key.name if self.key and not self.key.admin else None

    def sees(self, owner: str | None) -> bool:
        return self.only_owner in (None, owner)

    @property
    def identity(self) -> str:
        """What its idempotency keys belong to. A name keeps them when its key is changed."""
        return f"name={self.key.name}" if self.key else self.digest.hex() or "local"
