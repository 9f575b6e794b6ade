"""An output after its job: its state, deleting it, and links to it."""

import os
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx

from ckptforge.client.connection import Connection
from ckptforge.client.downloads import download_files
from ckptforge.errors import ConversionError
from ckptforge.recipe.validation import validate
from ckptforge.schemas.jobs import Link
from ckptforge.schemas.outputs import OutputStatus, PruneRequest, Pruning, SharedModel, ShareRequest
from ckptforge.schemas.progress import Progress

_DELETION_SECONDS = 3600  # files that were copied since the job are read first
_LINK = re.compile(r"(?P<service>.+)(?P<route>/v1/shared/[\w-]+)/?")


def delete(connection: Connection, job_route: str) -> OutputStatus:
    return connection.call(OutputStatus, "DELETE", f"{job_route}/output", timeout=_patient(connection))


def prune(connection: Connection, **fields: object) -> Pruning:
    body = validate(PruneRequest, fields).model_dump(exclude_none=True)
    return connection.call(Pruning, "POST", "/v1/outputs/prune", json=body, timeout=_patient(connection))


def share(connection: Connection, job_route: str, seconds: int) -> Link:
    body = validate(ShareRequest, {"expires_in": seconds}).model_dump()
    link = connection.call(Link, "POST", f"{job_route}/share", json=body)
    return link.model_copy(update={"url": connection.url + link.url})


def download_shared(
    link: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], object] | None = None,
    transport: httpx.BaseTransport | None = None,
) -> list[Path]:
    """Fetch the model behind a link from `Job.share`, with checksums verified. Call it again to resume.

    No API key is needed, or sent. The folder's default is the model's name.
    """
    parts = _LINK.fullmatch(link.strip())
    if not parts:
        raise ConversionError("invalid_link", "A link to a model looks like https://HOST/v1/shared/job_….")
    route = f"{parts['route']}/files"
    with closing(Connection(parts["service"], "", 30, 10, transport)) as connection:
        shared = connection.call(SharedModel, "GET", route)
        if folder is None and not re.fullmatch(r"[\w@+=][\w@+=.-]*", shared.name):
            raise ConversionError("access_denied", f"The link names a folder that is not safe: {shared.name!r}.")
        into = Path(shared.name if folder is None else folder)
        return download_files(connection, route, shared.manifest, shared.single_file, into, None, on_progress)


def _patient(connection: Connection) -> httpx.Timeout:
    return httpx.Timeout(connection.timeout, read=_DELETION_SECONDS)
