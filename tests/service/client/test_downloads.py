from pathlib import Path

import httpx
import pytest

from tests.service.client.kit import cut_short, meddled
from tests.support.checks import EXAMPLE, contents, refused


def stored(job):
    return contents(Path(job.recipe["output"]["uri"]))


def is_weights(request):
    return request.url.path.endswith(".safetensors")


def test_a_download_is_the_whole_output_and_a_repeat_fetches_nothing(service, sharded, tmp_path):
    client, requests = meddled(service, lambda *_: None)
    job, seen = client.job(sharded.id), []
    paths = job.download(tmp_path, on_progress=seen.append)
    assert contents(tmp_path) == stored(sharded)
    assert seen[-1].bytes_done == seen[-1].bytes_total == sum(path.stat().st_size for path in paths)
    requests.clear()
    assert (job.download(tmp_path), requests) == (paths, [])


def test_a_link_that_keeps_breaking_still_gets_there(service, sharded, tmp_path):
    client, requests = meddled(service, lambda request, reply: is_weights(request) and cut_short(reply, 5000))
    client.job(sharded.id).download(tmp_path)
    assert contents(tmp_path) == stored(sharded)
    assert "bytes=10000-" in [request.headers.get("range") for request in requests]


@pytest.mark.parametrize("trouble", [None, "the kept part is damaged", "range is ignored"])
def test_an_interrupted_download_shows_no_file_and_resumes(service, sharded, tmp_path, trouble):
    def die_after_a_start(request, reply):
        return is_weights(request) and cut_short(reply, 0 if "range" in request.headers else 3000)

    with refused("unavailable"):
        meddled(service, die_after_a_start, retry_seconds=0)[0].job(sharded.id).download(tmp_path)
    assert all(name.startswith(".") for name in contents(tmp_path))
    if trouble == "the kept part is damaged":
        next(path for path in tmp_path.iterdir() if path.stat().st_size == 3000).write_bytes(bytes(3000))

    def send_all(request, reply):
        if trouble == "range is ignored" and "range" in request.headers:
            return httpx.Response(200, content=stored(sharded)[Path(request.url.path).name])
        return None

    client, requests = meddled(service, send_all)
    client.job(sharded.id).download(tmp_path)
    assert contents(tmp_path) == stored(sharded)
    assert "bytes=3000-" in [request.headers.get("range") for request in requests]


@pytest.mark.parametrize("spoil", [lambda data: data[::-1], lambda data: data + b"more"])
def test_wrong_bytes_never_get_a_name(service, sharded, tmp_path, spoil):
    def meddle(request, reply):
        return is_weights(request) and httpx.Response(200, content=spoil(reply.content))

    with refused("verification_failed", ".safetensors"):
        meddled(service, meddle)[0].job(sharded.id).download(tmp_path)
    assert all(name.startswith(".") for name in contents(tmp_path))


@pytest.mark.parametrize(
    "name", ["../out.json", "a/../../out.json", "{top}/out.json", "..\\\\out", "C:out", ".profile"]
)
def test_names_from_the_server_stay_inside_the_folder(service, sharded, tmp_path, name):
    def rename(request, reply):
        return httpx.Response(200, text=reply.text.replace('"config.json"', f'"{name.format(top=tmp_path)}"'))

    with refused("access_denied", "not safe"):
        meddled(service, rename)[0].job(sharded.id).download(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_other_files_are_neither_replaced_nor_mixed_in(sharded, tmp_path):
    (tmp_path / "model.safetensors").write_text("another model")
    with refused("output_exists", "model.safetensors"):
        sharded.download(tmp_path)
    assert sharded.download(tmp_path, ["config.json"]) == [tmp_path / "config.json"]
    assert contents(tmp_path).keys() == {"model.safetensors", "config.json"}
    (tmp_path / "config.json").write_text("{}")
    with refused("output_exists", "config.json"):
        sharded.download(tmp_path, ["config.json"])
    with refused("not_found", "Did you mean 'config.json'"):
        sharded.download(tmp_path, ["conifg.json"])


def test_a_bucket_gets_no_api_key(service, bucket, tmp_path):
    client, requests = meddled(service, lambda request, reply: reply.is_success and cut_short(reply, 30_000))
    job = client.submit({"source": EXAMPLE, "output": f"{bucket.uri}/tiny.safetensors"}).wait(120)
    job.download(tmp_path)
    assert contents(tmp_path) == {
        name: bucket.get(name) for name in ("tiny.safetensors", "tiny.safetensors.ckptforge.json")
    }
    to_store = [request.headers for request in requests if request.url.port != service.port]
    assert [(headers.get("range"), headers.get("authorization")) for headers in to_store] == [
        (None, None),
        ("bytes=30000-", None),
    ]
