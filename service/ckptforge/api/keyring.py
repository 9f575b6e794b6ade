"""All the keys that open the service."""

import hmac

from ckptforge.api.callers import Caller, digest_of
from ckptforge.api.keys_file import KeysFile
from ckptforge.errors import ConversionError
from ckptforge.settings import Settings


class Keyring:
    """Whether there is a keys file is settled at the start, so emptying or deleting it never opens the service."""

    def __init__(self, settings: Settings) -> None:
        self._unnamed = [Caller(digest_of(key.get_secret_value())) for key in settings.api_keys]
        self._file = KeysFile(settings.keys_path) if settings.has_keys_file else None
        self.is_needed = bool(self._unnamed or self._file)

    def callers(self) -> list[Caller]:
        """Named ones first: a key that is listed both ways gets the lesser rights."""
        return [*((self._file and self._file.callers()) or ()), *self._unnamed]

    def holder_of(self, api_key: str) -> Caller | None:
        given = digest_of(api_key)
        caller = next((each for each in self.callers() if hmac.compare_digest(given, each.digest)), None)
        if caller is None and api_key:
            self.require_whole()
        return caller

    def require_whole(self) -> None:
        """Before a key or a link is called invalid."""
        if self._file and self._file.callers() is None:
            message = "The service cannot read its CKPTFORGE_KEYS_FILE. Its log says why."
            raise ConversionError("unavailable", message, retryable=True)
