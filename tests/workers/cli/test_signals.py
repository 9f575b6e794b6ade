"""`ckptforge convert` as a real process, stopped while it replaces an output in a bucket."""

import json
import signal
import subprocess

import pytest

from ckptforge.publication.audit import audit
from ckptforge.storage.store import STAGING_PREFIX
from tests.service.publication.kit import OUT, attempt, model, value_in
from tests.support.checks import CKPTFORGE


@pytest.mark.parametrize(
    ("prefix", "stop", "at", "status"),
    [
        ([], signal.SIGHUP, "UploadPart", 130),
        ([], signal.SIGTERM, "CompleteMultipartUpload", 0),
        (["nohup"], signal.SIGHUP, "UploadPart", 0),
    ],
)
def test_the_exit_status_says_which_output_is_there(strict, tmp_path, prefix, stop, at, status):
    attempt(model(tmp_path / "1", 1))

    def send(request):
        is_hidden = STAGING_PREFIX in request.key  # a side file's copy, which is completed before the decision
        if request.operation in (at, "AbortMultipartUpload") and not is_hidden:  # and again while it cleans up
            process.send_signal(stop)

    strict.after = send
    command = [*prefix, CKPTFORGE, "convert", model(tmp_path / "2", 2), OUT, "--json", "--recipe", tmp_path / "r.json"]
    (tmp_path / "r.json").write_text(json.dumps({"output": {"if_exists": "replace"}}))
    process = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL))
    printed, _ = process.communicate(timeout=200)
    files = strict.contents("out")
    assert (process.returncode, value_in(files)) == (status, 1 if status else 2)
    assert (audit(OUT).intact, len(files), strict.uploads) == (True, 3, {})
    assert status or json.loads(printed) == json.loads(files["ckptforge.json"])
