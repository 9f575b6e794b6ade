"""The dashboard's static files. They need no API key: all that they show comes from the public API."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from ckptforge import dashboard
from ckptforge.api.bodies import unless_known

router = APIRouter(include_in_schema=False)

_STATIC = Path(dashboard.__file__).with_name("static")
# Not the system's table, which on some machines calls scripts plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new
}


@router.api_route("/", methods=["GET", "HEAD"])
def dashboard_page(request: Request) -> Response:
    return dashboard_file("index.html", request)


@router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
def dashboard_file(name: str, request: Request) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return unless_known(request, _FILES[name].read_bytes(), _HEADERS, _MEDIA_TYPES[_FILES[name].suffix])
