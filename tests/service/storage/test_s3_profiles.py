"""Buckets in several stores, while the environment names yet another."""

from urllib.parse import parse_qs, urlsplit

import pytest
import torch
from safetensors.torch import load, save

from ckptforge.publication.audit import audit
from ckptforge.settings import Settings
from ckptforge.storage.s3_client import make_client, presigned_url
from ckptforge_workers import convert
from tests.support.checks import assert_identical, refused
from tests.support.service import fetch
from tests.support.strict_s3 import StrictS3

WEIGHTS = {"a": torch.arange(8.0)}


def keys(name):
    return f"aws_access_key_id={name}-key\naws_secret_access_key=dummy\n"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(setting, config):
        (tmp_path / "config").write_text(config)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("CKPTFORGE_S3_PROFILES", setting)

    return write


def test_a_job_reads_from_one_store_and_writes_to_another(strict, configure, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", strict.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-default-store")
    with StrictS3() as first, StrictS3() as second:
        second.region, signed = "auto", {first: set(), second: set()}
        for store, seen in signed.items():
            store.before = lambda request, seen=seen: seen.add(
                (
                    request.headers["Authorization"].split("/")[0].split("=")[1],
                    "X-Amz-Security-Token" in request.headers,
                )
            )
        configure(
            "runs=one, s3://models=two",
            f"[profile one]\nendpoint_url={first.url}\n{keys('one')}"
            f"[profile two]\nservices=own\nregion=auto\n{keys('two')}[services own]\ns3 =\n  endpoint_url={second.url}",
        )
        first.put("in.safetensors", save(WEIGHTS))
        for _ in range(2):
            convert(
                {"source": "s3://runs/in.safetensors", "output": {"uri": "s3://models/out", "if_exists": "replace"}}
            )
        assert_identical(load(second.contents("out")["model.safetensors"]), WEIGHTS)
        assert audit("s3://models/out").intact
        assert list(signed.values()) == [{("one-key", False)}, {("two-key", False)}]
        assert (list(first.objects), strict.requests) == (["in.safetensors"], {})

        second.before = lambda _: None
        link = presigned_url("s3://models/out/model.safetensors", "http://127.0.0.1:1", 60)
        assert_identical(load(fetch(link).content), WEIGHTS)
        convert({"source": "s3://models/out", "output": "s3://models-too/out"})
        assert "model.safetensors" in strict.contents("out")


def test_a_profile_without_an_endpoint_or_region_does_not_take_the_environments(configure, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "auto")
    configure("runs=aws", f"[profile aws]\n{keys('aws')}")
    client = make_client("aws")  # which sends nothing
    assert (client.meta.endpoint_url, client.meta.region_name) == ("https://s3.amazonaws.com", "us-east-1")


def test_a_role_is_assumed_at_the_profiles_endpoint(strict, configure, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with StrictS3() as own:
        role = "role_arn=arn:aws:iam::123456789012:role/r\nsource_profile=user"
        configure("runs=p", f"[profile p]\nendpoint_url={own.url}\n{role}\n[profile user]\n{keys('user')}")
        asked = []
        monkeypatch.setattr(
            own, "serve", lambda *request: asked.append(request[-1]) or (403, {"Content-Length": 0}, b"")
        )
        with refused("storage_error", "profile p", "endpoint_url"):  # the reply is no STS's
            audit("s3://runs/in")
    assert (b"Action=AssumeRole" in asked[0], strict.requests) == (True, {})


def test_a_profile_names_the_address_for_its_links(strict, configure):
    configure(
        "models=p", f"[profile p]\nendpoint_url={strict.url}\nckptforge_public_url=http://127.0.0.1:2\n{keys('p')}"
    )
    link = urlsplit(presigned_url("s3://models/a", "http://127.0.0.1:1", 60))
    assert (link.port, parse_qs(link.query)["X-Amz-Credential"][0].split("/")[0]) == (2, "p-key")


@pytest.mark.parametrize(
    ("profile", "code", "words"),
    [
        ("[profile other]\n", "invalid_setting", "CKPTFORGE_S3_PROFILES"),
        ("[profile p]\nendpoint_url={url}\nservices=absent\n", "invalid_setting", "incomplete"),
        ("[profile p]\nendpoint_url={url}\n", "access_denied", "Give the profile its keys"),
    ],
)
def test_a_bad_profile_never_falls_back_on_the_default_store(strict, configure, profile, code, words):
    configure("runs=p", profile.format(url=strict.url))
    with refused(code, "s3://runs/in", "profile p", words):
        audit("s3://runs/in")
    assert not strict.requests


@pytest.mark.parametrize("setting", ["runs", "runs=", "=p", "runs/exp=p", "runs=a;models=b", "runs=a,runs=b"])
def test_a_mistake_in_the_setting_stops_a_server_and_a_job(strict, configure, setting):
    configure(setting, "")
    for start in (Settings.from_environment, lambda: audit("s3://runs/in")):
        with refused("invalid_setting", "CKPTFORGE_S3_PROFILES"):
            start()
    assert not strict.requests
