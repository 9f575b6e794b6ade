"""Locations as strings: an absolute path, `s3://bucket/key` or `hf://owner/name[@revision]/path`."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from ckptforge.errors import ConversionError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_HUB_PAGE = re.compile(r"(www\.)?(huggingface|hf)\.co/")
_MISTYPED_URL = re.compile(r"\s+(s3|hf|file)://|(s3|hf):[/\\]", re.IGNORECASE)
_SPECIAL_REVISION = re.compile(r"^([^/]+/[^/@]+)@refs/(pr|convert)/")


def normalize(location: str) -> str:
    """The one spelling of a location. Relative paths start at the working directory."""
    if not location.strip():
        raise ConversionError("invalid_recipe", "A location is empty.")
    if len(location) > 4096 or re.search("[\x00-\x1f\ud800-\udfff]", location):
        raise ConversionError("invalid_recipe", f"{location[:200]!r} is too long or holds a control character.")
    url = _URL.fullmatch(location)
    if not url and _MISTYPED_URL.match(location):  # as a path, an output would quietly land on the local disk
        raise ConversionError("invalid_recipe", "A URL starts with s3://, hf:// or file://: two slashes, no space.")
    if not url:
        return _absolute(location)
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file":
        path = rest.removeprefix("localhost")
        if not path.startswith("/"):
            raise ConversionError("invalid_recipe", "A file:// location needs an absolute path: file:///data/run.")
        return normalize(unquote(path))
    # Neither message repeats the location, which may hold credentials.
    if scheme not in ("s3", "hf"):
        advice = "Write a Hub model as hf://owner/name" if _HUB_PAGE.match(rest) else "Use a path, s3:// or hf://"
        raise ConversionError("invalid_recipe", f"{scheme}:// is not supported. {advice}.")
    if scheme == "hf":
        rest = _hub_model(rest)
    segments = rest.rstrip("/").split("/")
    if not _BUCKET.fullmatch(segments[0]):
        what = "bucket" if scheme == "s3" else "owner"
        message = f"{scheme}:// must be followed by a {what} name. Credentials belong in the environment."
        raise ConversionError("invalid_recipe", message)
    if {"", ".", ".."} & set(segments):
        raise ConversionError("invalid_recipe", f"{location} holds an empty, '.' or '..' segment.")
    if scheme == "hf" and len(segments) < 2:
        raise ConversionError("invalid_recipe", f"{location} must name a repository as hf://owner/name.")
    return f"{scheme}://{'/'.join(segments)}"


def normalize_start(location: str) -> str:
    """As `normalize`, for what may also be a whole store or an owner on the Hub."""
    if location in ("s3://", "hf://"):
        return location
    if location.startswith("hf://"):
        return "hf://" + f"{location[5:].rstrip('/')}/".removeprefix("models/").rstrip("/")
    return normalize(location)


def _hub_model(path: str) -> str:
    """As huggingface_hub reads it: the kind of repository may come first, and a revision is one segment."""
    path = path.removeprefix("models/")
    kind = path.partition("/")[0]
    if kind in ("datasets", "spaces", "kernels", "buckets", "models"):
        message = f"hf://{kind}/ is not supported: only model repositories are read. Download the files first."
        raise ConversionError("invalid_recipe", message)
    return _SPECIAL_REVISION.sub(r"\1@refs%2F\2%2F", path)


def _absolute(path: str) -> str:
    expanded = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown user
    # After a link, ".." means the parent of its target, which only the file system knows.
    return os.path.realpath(expanded) if ".." in expanded.parts else "/" + str(expanded).lstrip("/")


def scheme(uri: str) -> str:
    return "file" if uri.startswith("/") else uri.partition("://")[0]


def join(uri: str, name: str) -> str:
    return f"{uri.rstrip('/')}/{name}"


def name(uri: str) -> str:
    return uri.rpartition("/")[2]


def parent(uri: str) -> str | None:
    """The folder above; None at the top of a file system, bucket or repository."""
    top_depth = {"file": 0, "s3": 2, "hf": 3}[scheme(uri)]
    if uri == "/" or uri.count("/") <= top_depth:
        return None
    return uri.rpartition("/")[0] or "/"


def real(uri: str) -> str:
    """The location with every link followed."""
    return os.path.realpath(uri) if scheme(uri) == "file" else uri


def is_within(uri: str, folder: str) -> bool:
    return uri == folder or uri.startswith(folder if folder.endswith("/") else folder + "/")
