"""One line for each record, on stderr, with the job's id where there is one."""

import json
import logging
import re
from datetime import UTC, datetime

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_SIGNED_QUERY = re.compile(r"(?i)\b((?:signature|credential|token|password)=)[^&\s'\"]+")


def without_secrets(text: str) -> str:
    """Our own messages hold none. This is for libraries' messages, which may quote a URL."""
    return _SIGNED_QUERY.sub(r"\1***", _CREDENTIALS.sub("***@", text))


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        job_id, message = getattr(record, "job_id", None), without_secrets(record.getMessage())
        trace = without_secrets(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            fields = {"time": time, "level": record.levelname.lower(), "logger": record.name, "job_id": job_id}
            fields |= {"message": message, "traceback": trace}
            return json.dumps({name: value for name, value in fields.items() if value is not None})
        one_line = re.sub("[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], message)
        return " ".join(filter(None, (time, record.levelname, job_id, one_line))) + (f"\n{trace}" if trace else "")


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("ckptforge", "ckptforge_workers"):
        logging.getLogger(package).setLevel(logging.INFO)
