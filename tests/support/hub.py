"""A Hub in memory, on loopback, that takes what huggingface_hub sends: commits, and files by LFS or by Xet.

It follows the Hub's API reference, Git LFS's batch API and the Xet protocol's specification.
"""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit
from uuid import uuid4

TOKEN, READ_TOKEN = "hf_madeUpForWriting", "hf_madeUpForReading"
_LARGE = (".safetensors", ".bin", ".gguf")
_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "info": f"GET /api/models/{_REPO}/revision/(?P<revision>[^/]+)",
    "refs": f"GET /api/models/{_REPO}/refs",
    "commits": f"GET /api/models/{_REPO}/commits/(?P<revision>[^/]+)",
    "branch": f"POST /api/models/{_REPO}/branch/(?P<revision>[^/]+)",
    "preupload": f"POST /api/models/{_REPO}/preupload/(?P<revision>[^/]+)",
    "commit": f"POST /api/models/{_REPO}/commit/(?P<revision>[^/]+)",
    "xet_token": f"GET /api/models/{_REPO}/xet-write-token/(?P<revision>[^/]+)",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": "PUT /lfs/(?P<oid>[0-9a-f]+)",
    "xorb": "POST /cas/v1/xorbs/default/[0-9a-f]+",
    "shard": "POST /cas(?:/v1)?/shards",
    "resolve": f"(?:GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}
_WRITES = ("create", "branch", "preupload", "commit", "xet_token", "batch")


class Refusal(Exception):
    """Raised by a rule or by a test's hook, and sent as the reply."""

    def __init__(self, status, code="", message=""):
        self.status, self.code, self.message = status, code, message


@dataclass
class Commit:
    files: dict
    parent: "Commit | None" = None
    message: str = "initial commit"
    id: str = field(default_factory=lambda: hashlib.sha1(uuid4().bytes).hexdigest())

    def history(self):
        return [self, *(self.parent.history() if self.parent else ())]


class Repository:
    def __init__(self, private=True, files=None):
        self.private, self.tags = private, {}
        self.branches = {"main": Commit({".gitattributes": b"*.safetensors filter=lfs\n", **(files or {})})}

    def at(self, revision):
        heads = self.branches | self.tags
        found = {commit.id: commit for head in heads.values() for commit in head.history()} | heads
        if revision not in found:
            raise Refusal(404, "RevisionNotFound")
        return found[revision]

    def push(self, changes, branch="main", message="by hand"):
        """A file that is None is removed."""
        files = {name: data for name, data in (self.branches[branch].files | changes).items() if data is not None}
        self.branches[branch] = Commit(files, self.branches[branch], message)


class Hub:
    """`before` and `after` are called with each route's name."""

    def __init__(self):
        self.repositories, self.objects, self.requests = {}, {}, []
        self.before = self.after = lambda route: None
        self._chunks = []
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_XET_TELEMETRY_ENABLED": "false"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def contents(self, repo, branch="main"):
        return {name: data for name, data in self.repositories[repo].at(branch).files.items() if name[0] != "."}

    def messages(self, repo, branch="main"):
        return [commit.message for commit in reversed(self.repositories[repo].at(branch).history())][1:]

    def serve(self, method, path, headers, body):
        routes = ((route, re.fullmatch(pattern, f"{method} {path}")) for route, pattern in _ROUTES.items())
        route, found = next(((route, found) for route, found in routes if found), (None, None))
        self.requests.append(route or f"{method} {path}")
        if not route:
            raise Refusal(404)
        self.before(route)
        given = {name: unquote(value) for name, value in found.groupdict().items()}
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        is_known = token in (TOKEN, READ_TOKEN)
        with self._lock:
            if name := given.get("repo"):
                given["repo"] = self.repositories.get(name)
                if not given["repo"] or (given["repo"].private and not is_known):
                    raise Refusal(404 if is_known else 401, "RepoNotFound")
            if (route == "whoami" and not is_known) or (route in _WRITES and token != TOKEN):
                raise Refusal(403 if is_known else 401, message=f"Not with {token}")
            reply = getattr(self, f"_{route}")(body=body, headers=headers, repo_id=name, **given)
        self.after(route)
        return reply if isinstance(reply, tuple) else (200, {}, json.dumps(reply).encode())

    def _whoami(self, **_):
        return {"name": "me", "type": "user"}

    def _create(self, body, **_):
        wanted = json.loads(body)
        name = f"{wanted['organization']}/{wanted['name']}"
        if name in self.repositories:
            return 409, {}, json.dumps({"url": f"{self.url}/{name}"}).encode()
        self.repositories[name] = Repository(wanted.get("private") or wanted.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def _validate(self, body, **_):
        if "license: unheard-of" in json.loads(body)["content"]:
            return 400, {}, json.dumps({"errors": [{"message": '"license" must be one of …'}]}).encode()
        return {}

    def _info(self, repo, repo_id, revision, **_):
        def sibling(name, data):
            lfs = {"size": len(data), "sha256": _sha256(data), "pointerSize": 130} if name.endswith(_LARGE) else None
            return {"rfilename": name, "size": len(data), "lfs": lfs}

        commit = repo.at(revision)
        siblings = [sibling(*file) for file in commit.files.items()]
        return {"id": repo_id, "sha": commit.id, "private": repo.private, "siblings": siblings}

    def _refs(self, repo, **_):
        def listed(heads):
            return [{"name": name, "ref": name, "targetCommit": commit.id} for name, commit in heads.items()]

        return {"branches": listed(repo.branches), "tags": listed(repo.tags), "converts": []}

    def _commits(self, repo, revision, **_):
        common = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [{"id": commit.id, "title": commit.message, **common} for commit in repo.at(revision).history()]

    def _branch(self, repo, revision, body, **_):
        if revision in repo.branches:
            raise Refusal(409)
        repo.branches[revision] = repo.at(json.loads(body).get("startingPoint", "main"))
        return {}

    def _preupload(self, repo, revision, body, **_):
        asked, there = json.loads(body), repo.at(revision).files
        ignored = (asked.get("gitIgnore") or there.get(".gitignore", b"").decode()).split()

        def verdict(name):
            is_large, data = name.endswith(_LARGE), there.get(name)
            oid = data and (_sha256(data) if is_large else hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest())
            mode = "lfs" if is_large else "regular"
            return {"path": name, "uploadMode": mode, "shouldIgnore": name in ignored, "oid": oid}

        return {"files": [verdict(file["path"]) for file in asked["files"]]}

    def _batch(self, body, **_):
        def answer(wanted):
            actions = {"actions": {"upload": {"href": f"{self.url}/lfs/{wanted['oid']}"}}}
            return wanted | ({} if wanted["oid"] in self.objects else actions)

        return {"transfer": "basic", "objects": list(map(answer, json.loads(body)["objects"]))}

    def _put(self, oid, body, **_):
        if _sha256(body) != oid:
            raise Refusal(400)
        self.objects[oid] = body
        return {}

    def _xet_token(self, **_):
        url, expiry = f"{self.url}/cas", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiry}
        return 200, headers, json.dumps({"casUrl": url, "accessToken": "xet", "exp": expiry}).encode()

    def _xorb(self, body, **_):
        """Only chunks that are not compressed, of one small file at a time."""
        while body and not body.startswith(b"XETBLOB"):
            size = int.from_bytes(body[1:4], "little")
            self._chunks.append(body[8 : 8 + size])
            body = body[8 + size :]
        return {"was_inserted": True}

    def _shard(self, body, **_):
        data, self._chunks = b"".join(self._chunks), []
        digest = hashlib.sha256(data).digest()
        if b"".join(digest[at : at + 8][::-1] for at in range(0, 32, 8)) in body:
            self.objects[digest.hex()] = data
        return {"result": 1}

    def _commit(self, repo, revision, body, **_):
        header, *operations = map(json.loads, body.splitlines())
        if revision not in repo.branches:
            raise Refusal(404, "RevisionNotFound")
        head, changes = repo.branches[revision], {}
        if header["value"].get("parentCommit", head.id) != head.id:
            raise Refusal(412, message="A commit has happened since. Please refresh and try again.")
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile" and value["path"] not in head.files:
                raise Refusal(404, "EntryNotFound")
            if kind == "lfsFile" and value["oid"] not in self.objects:
                raise Refusal(400, message="An LFS pointer points to a file that does not exist.")
            inline = base64.b64decode(value["content"]) if kind == "file" else None
            changes[value["path"]] = self.objects[value["oid"]] if kind == "lfsFile" else inline
        repo.push(changes, revision, header["value"]["summary"])
        new = repo.branches[revision].id
        return {"commitOid": new, "commitUrl": f"{self.url}/{_['repo_id']}/commit/{new}"}

    def _resolve(self, repo, revision, name, headers, **_):
        commit = repo.at(revision)
        if name not in commit.files:
            raise Refusal(404, "EntryNotFound")
        data = commit.files[name]
        sent = {"ETag": f'"{_sha256(data)}"', "X-Repo-Commit": commit.id}
        if "Range" not in headers:
            return 200, sent, data
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        return 206, sent | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, headers, content = self.server.hub.serve(self.command, urlsplit(self.path).path, self.headers, body)
        except Refusal as refusal:
            status, headers = refusal.status, {"X-Error-Code": refusal.code, "X-Error-Message": refusal.message}
            content = b"{}"
        except ConnectionError:
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):  # the sender was killed
            super().handle()

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass
