import json
import subprocess

import pytest

from tests.support import warm
from tests.support.servers import ROOT
from tests.workers.readers.fuzzing import TARGETS


@pytest.fixture(scope="module")
def report():
    command = [*warm.python("training"), "-m", "tests.workers.readers.fuzzing", "200"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=280).stdout)


@pytest.mark.parametrize("target", TARGETS)
def test_only_coded_errors(report, target):
    outcomes = report[target]["outcomes"]
    assert report[target]["findings"] == {}
    assert 0 < outcomes["read"] < sum(outcomes.values())  # the changes are neither all fatal nor all harmless
