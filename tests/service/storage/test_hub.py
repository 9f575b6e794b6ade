"""The real Hub for the plain case, and a stand-in on loopback for what it will not do on request."""

import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
import safetensors.torch
from huggingface_hub import constants, hf_hub_download, model_info, parse_hf_uri

from ckptforge import Recipe
from ckptforge.storage import locations, patience
from ckptforge_workers import convert, load, plan
from ckptforge_workers.engine.conversion import RunOptions, prepare
from tests.support.checks import assert_identical, read_model, refused
from tests.support.servers import free_port
from tests.workers.readers.saving import weights

COMMIT, TOKEN = "c0" * 20, "hf_madeUpForThisTest"
FILES = {"model.safetensors": safetensors.torch.save(weights()), "config.json": b"{}"}
FILES["text encoder/model.safetensors"] = safetensors.torch.save(weights(1))


class Handler(BaseHTTPRequestHandler):
    """The Hub when addressed as 127.0.0.1, and its CDN when addressed as localhost."""

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((path, self.headers["Authorization"]))
        if path.startswith("/api/") and server.api_error:
            self.reply(*server.api_error)
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in FILES.items()]
            self.reply(200, {}, json.dumps({"id": "org/toy", "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith("/cdn/") and not self.is_signed_for_this_range():
            self.reply(403, {})
        elif path.startswith("/cdn/"):
            self.send_range(FILES[path.removeprefix("/cdn/")], server.faults.pop(0) if server.faults else None)
        elif server.busy:
            self.reply(*server.busy.pop(0))
        elif server.file_error:
            self.reply(*server.file_error)
        else:
            name = self.path.removeprefix(f"/org/toy/resolve/{COMMIT}/")
            # As the Hub's links to Xet storage are, when it is asked with a range.
            signed_for = self.headers.get("Range", "none" if server.signs_only_ranges else "")
            self.reply(302, {"Location": f"http://localhost:{server.server_port}/cdn/{name}?range={signed_for}"})

    def is_signed_for_this_range(self):
        return parse_qs(urlsplit(self.path).query).get("range") in (None, [self.headers["Range"]])

    def send_range(self, data, fault):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if isinstance(fault, int):
            self.reply(fault, {}, data)
        else:
            headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            self.reply(206, headers, data[first : last + 1], 3 if fault == "cut" else None)

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


def _point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(patience, "SECONDS", 0.5)


@pytest.fixture
def stand_in(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.api_error, server.file_error = [], [], None, None
        server.busy, server.signs_only_ranges = [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        _point_at(monkeypatch, server.server_port)
        yield server
        server.shutdown()


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "refs%2Fpr%2F3"])
def test_a_revision_is_resolved_once_and_pinned(stand_in, tmp_path, revision):
    manifest = convert({"source": f"hf://org/toy@{revision}", "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), weights())
    assert {source.version for source in manifest.sources} == {COMMIT}
    lookups = [path for path, _ in stand_in.requests if path.startswith("/api/")]
    assert lookups == [f"/api/models/org/toy/revision/{unquote(revision)}"]


def test_another_process_of_the_same_job_reads_the_same_commit(stand_in):
    recipe = Recipe.parse({"source": "hf://org/toy"})
    blueprint = prepare(recipe, RunOptions(2**24, "cpu")).blueprint
    stand_in.requests.clear()
    assert prepare(recipe, RunOptions(2**24, "cpu"), blueprint).blueprint == blueprint
    assert stand_in.requests[0][0] == f"/api/models/org/toy/revision/{COMMIT}"


def test_a_subfolder_and_a_file(stand_in):
    assert_identical(load("hf://org/toy/text encoder/"), weights(1))
    assert_identical(load("hf://org/toy/model.safetensors"), weights())
    with refused("source_not_found", "Did you mean 'text encoder'?"):
        load("hf://org/toy/text_encoder")


def test_the_token_goes_to_the_hub_alone_which_is_asked_once_for_a_link(stand_in):
    load("hf://org/toy/text encoder")
    assert sum(path.startswith("/cdn/") for path, _ in stand_in.requests) > 2
    seen = {(path.startswith("/cdn/"), token) for path, token in stand_in.requests}
    assert seen == {(False, f"Bearer {TOKEN}"), (True, None)}
    assert sum("/resolve/" in path for path, _ in stand_in.requests) == 1


def test_links_that_each_serve_one_range(stand_in, tmp_path):
    stand_in.signs_only_ranges = True
    convert({"source": "hf://org/toy", "output": tmp_path / "out"}, memory_budget=4096)
    assert_identical(read_model(tmp_path / "out"), weights())


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=250'}, {"Retry-After": "250"}])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(stand_in, monkeypatch, headers):
    pauses = []
    monkeypatch.setattr(patience.Patience, "_pause", lambda _, seconds: pauses.append(int(seconds)))
    stand_in.busy += [(429, headers)] * 2
    assert_identical(load("hf://org/toy"), weights())
    assert pauses == [250, 250]
    stand_in.busy += [(429, headers)] * 9
    with refused("storage_error", "429", "HF_TOKEN"):
        load("hf://org/toy")


@pytest.mark.parametrize("path", ["models/org/toy", "models/org/toy@refs/pr/3/a", "org/toy@refs/convert/x/a/b"])
def test_a_location_is_read_as_huggingface_hub_reads_it(path):
    parsed = parse_hf_uri(f"hf://{path}")
    revision = f"@{quote(parsed.revision, safe='')}" if parsed.revision else ""
    assert locations.normalize(f"hf://{path}") == f"hf://{parsed.id}{revision}/{parsed.path_in_repo}".rstrip("/")


def test_only_models_are_read(stand_in):
    assert_identical(load("hf://models/org/toy"), weights())
    with refused("invalid_recipe", "only model repositories"):
        load("hf://datasets/org/toy")


@pytest.mark.parametrize("faults", [["cut"] * 12, [503, 429] * 5, [None, 403]], ids=["broken", "busy", "expired"])
def test_passing_faults_are_ridden_out(stand_in, faults, monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 60)
    monkeypatch.setattr(patience, "_LONGEST_PAUSE", 0.01)
    stand_in.faults += faults
    assert_identical(load("hf://org/toy"), weights())
    assert not stand_in.faults


@pytest.mark.parametrize(("fault", "words"), [(200, "another range"), (503, "503")])
def test_lasting_faults(stand_in, fault, words):
    stand_in.faults += [fault] * 20
    with refused("storage_error", words) as caught:
        load("hf://org/toy")
    assert caught.value.retryable


@pytest.mark.parametrize(
    ("where", "status", "name", "code", "words"),
    [
        ("api_error", 401, "RepoNotFound", "source_not_found", "private"),
        ("api_error", 404, "RevisionNotFound", "source_not_found", "revision"),
        ("file_error", 403, "GatedRepo", "access_denied", "gated"),
        ("file_error", 403, "Other", "access_denied", "HF_TOKEN"),
    ],
)
def test_refusals_never_show_the_token(stand_in, where, status, name, code, words):
    setattr(stand_in, where, (status, {"X-Error-Code": name, "X-Error-Message": f"Not with {TOKEN}"}))
    with refused(code, "hf://org/toy", words) as caught:
        load("hf://org/toy")
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_an_unreachable_hub(monkeypatch):
    _point_at(monkeypatch, free_port())
    with refused("storage_error", "hf://org/toy", "network"):
        load("hf://org/toy")


@pytest.mark.hub
def test_a_public_model(hub_model, tmp_path):
    name = "timm/resnet18.a1_in1k"
    uri = hub_model(name)
    assert {source.version for source in plan({"source": uri}).sources} == {model_info(name).sha}
    want = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors", cache_dir=tmp_path))
    assert_identical(load(uri), want)
