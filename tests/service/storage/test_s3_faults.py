"""Outages, slow links, and what stores say when something is wrong."""

import json
import socket
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
import torch
from safetensors.torch import load, save

from ckptforge.publication.audit import audit
from ckptforge.storage import Storage, patience
from ckptforge.storage.s3_client import presigned_url
from ckptforge_workers import convert
from tests.service.publication.kit import OUT, attempt, model
from tests.support.checks import assert_identical, refused
from tests.support.service import fetch
from tests.support.strict_s3 import Refusal

SOURCE = "s3://runs/wide.safetensors"


def put_source(store, mebibytes):
    weights = {"wide": torch.arange(mebibytes * 2**18, dtype=torch.int32)}
    store.put("wide.safetensors", save(weights))
    return weights


@pytest.mark.parametrize("fault", [Refusal(503, "SlowDown"), Refusal(500, "InternalError"), ConnectionError()])
def test_an_outage_costs_only_its_time(strict, fault):
    """Each range and part fails a dozen times, which is more than botocore would try."""
    weights, tries = put_source(strict, 20), {}

    def fail(request):
        large = request.query.get("partNumber") or request.headers.get("Range")
        if large and request.key.endswith(".safetensors"):
            tries[large] = tries.get(large, 0) + 1
            if tries[large] <= 12:
                raise fault

    strict.before = fail
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patience, "_LONGEST_PAUSE", 0.001)
        convert({"source": SOURCE, "output": OUT})
    assert_identical(load(strict.contents("out")["model.safetensors"]), weights)
    assert strict.requests["UploadPart"] == 3 + 2  # and the manifest's and the commit record's
    assert strict.requests["CreateMultipartUpload"] == 3


def test_parts_are_not_sent_over_and_over_while_the_store_is_away(strict, monkeypatch):
    monkeypatch.setattr(patience, "_LONGEST_PAUSE", 0.001)
    put_source(strict, 7)
    refusals = []

    def fail(request):
        if (refusals or request.operation == "UploadPart") and len(refusals) < 20:
            refusals.append(request.operation)
            raise Refusal(503, "SlowDown")

    strict.before = fail
    convert({"source": SOURCE, "output": OUT})
    assert (len(refusals), refusals.count("UploadPart")) == (20, 1)


def test_an_outage_without_end_fails_at_the_deadline_and_says_so_before(strict, monkeypatch, caplog):
    monkeypatch.setattr(patience, "SECONDS", 0.5)
    monkeypatch.setattr(patience, "_QUIET_SECONDS", -1)

    def fail(_):
        raise Refusal(503, "SlowDown")

    strict.before = fail
    with refused("storage_error", "SlowDown") as caught:
        convert({"source": SOURCE, "output": OUT})
    assert caught.value.retryable
    assert caplog.text.count("Trying for up to") == 1


def test_a_failed_job_does_not_wait_out_an_outage(strict, tmp_path, monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 10**6)  # longer than the test may take
    monkeypatch.setattr(patience, "SHORT_SECONDS", 0.1)

    def fail(_):
        raise Refusal(503, "SlowDown")

    def stop(progress):
        if progress.bytes_done:
            strict.before = fail
            raise KeyboardInterrupt

    recipe = {"source": model(tmp_path / "1", 1), "output": OUT}
    with pytest.raises(KeyboardInterrupt):
        convert(recipe, on_progress=stop)
    strict.before = lambda _: None
    convert(recipe)
    assert (audit(OUT).intact, strict.uploads) == (True, {})


def test_a_part_that_takes_longer_than_any_timeout_is_sent_once(strict, monkeypatch):
    """A socket's timeout is for a whole `sendall`. So that nobody waits, the uplink's time is only counted."""
    sendall, bytes_per_second, timeouts_used = socket.socket.sendall, 20_000, []

    def over_the_uplink(connection, data):
        if timeout := connection.gettimeout():  # the store's end has none
            timeouts_used.append(len(data) / bytes_per_second / timeout)
        sendall(connection, data)

    monkeypatch.setattr(socket.socket, "sendall", over_the_uplink)
    put_source(strict, 15)
    convert({"source": SOURCE, "output": OUT})
    assert max(timeouts_used) < 1 < sum(timeouts_used) / 2
    assert strict.received < 15.1 * 2**20


@pytest.mark.parametrize(
    ("uri", "like_google"), [(OUT, False), (OUT, True), ("s3://models--use1-az4--x-s3/out", False)]
)
def test_each_kind_of_bucket_takes_and_replaces_a_checked_file_of_several_parts(strict, uri, like_google):
    strict.like_google = like_google
    weights = put_source(strict, 9)
    attempt(SOURCE, uri)
    sent = strict.received
    attempt(SOURCE, uri, verify=["readback"])
    assert_identical(load(strict.contents("out")["model.safetensors"]), weights)
    assert (audit(uri).intact, len(strict.contents("out")), strict.uploads) == (True, 2, {})
    assert round(strict.received / sent) == (3 if like_google else 2)


def test_a_link_is_signed_for_the_buckets_region_with_the_credentials_of_now(strict, tmp_path, monkeypatch):
    strict.region = "eu-west-3"
    strict.put("a", b"weights")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for key in ("first-key", "rotated-key"):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy")
        link = presigned_url("s3://models/a", None, 60)
        assert parse_qs(urlsplit(link).query)["X-Amz-Credential"][0].startswith(f"{key}/")
        assert fetch(link).content == b"weights"


def test_an_archived_source_is_said_to_be(strict):
    strict.put("wide.safetensors", save({"a": torch.ones(1)}), archived=True)
    with refused("storage_error", SOURCE, "archived", "restore-object") as caught:
        convert({"source": SOURCE, "output": OUT})
    assert not caught.value.retryable


@pytest.mark.parametrize(
    ("operation", "refusal", "words"),
    [
        ("ListObjects", Refusal(400, "ExpiredToken"), "login has expired"),
        ("HeadObject", Refusal(400, "ExpiredToken"), "login has expired"),
        ("GetObject", Refusal(403, "AccessDenied", "secret is not authorized to perform: kms:Decrypt"), "KMS key"),
        ("GetObject", Refusal(400, "KMS.DisabledException"), "KMS key"),
        ("GetObject", Refusal(403, "RequestTimeTooSkewed"), "clock"),
        ("GetObject", Refusal(403, "AccessDenied"), "policy"),
    ],
)
def test_a_refusal_names_its_cause(strict, operation, refusal, words):
    put_source(strict, 1)

    def refuse(request):
        if request.operation == operation:
            raise refusal

    strict.before = refuse
    with refused("access_denied", words) as caught:
        convert({"source": SOURCE, "output": OUT})
    assert "secret" not in caught.value.message


@pytest.mark.parametrize("kind", ["sso", "process"])
def test_a_login_that_has_lapsed_is_not_blamed_on_the_store(strict, tmp_path, monkeypatch, kind):
    lapsed = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}
    (tmp_path / "lapsed.json").write_text(json.dumps(lapsed))
    profiles = {
        "sso": f"sso_start_url={strict.url}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=role",
        "process": f"credential_process=cat {tmp_path / 'lapsed.json'}",
    }
    (tmp_path / "config").write_text(f"[default]\n{profiles[kind]}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with refused("access_denied", "login has expired"):
        convert({"source": SOURCE, "output": OUT})


def test_no_request_follows_an_interrupt_that_comes_while_its_thread_starts(strict, monkeypatch):
    store, start, started, sent = Storage().store(OUT), threading.Thread.start, [], []

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.for_each(sent.append, "ab")
    started[0].join()
    assert sent == []
