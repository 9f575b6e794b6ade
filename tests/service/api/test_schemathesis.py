"""Generated requests against a real API process. It has no worker and no webhook secret, so nothing is run or sent."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.checks import EXAMPLE
from tests.support.servers import PATIENCE_SECONDS
from tests.support.service import Service


def test_no_request_gives_a_server_error(tmp_path, postgresql):
    with Service(tmp_path, database_url=postgresql.new_database(), api_keys="key") as service:
        service.start_api()
        service.submit({"source": str(EXAMPLE)})
        options = shlex.split(
            "--checks not_a_server_error,response_schema_conformance --phases examples,fuzzing --max-examples 25 "
            "--seed 1 --generation-database none --suppress-health-check all --max-redirects 0 "
            f"--request-timeout {PATIENCE_SECONDS}"
        )
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", *options]
        done = subprocess.run(
            [*command, "-H", "Authorization: Bearer key"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr
        assert "Traceback" not in service.log
