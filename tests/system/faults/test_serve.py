"""`ckptforge serve` with no settings: SQLite, the embedded broker and a worker of its own."""

import os
import signal

from tests.support.checks import EXAMPLE, assert_identical, read_model
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.service import Service
from tests.system.faults.trial import MARKER, example_weights


def test_a_job_outlasts_ctrl_c_a_hang_up_and_kill_9_which_all_take_the_worker_along(tmp_path, bucket, seaweedfs):
    recipe = {"source": str(EXAMPLE), "output": {"uri": f"{bucket.uri}/out"}}
    with Proxy(seaweedfs.url) as proxy, Service(tmp_path, {"AWS_ENDPOINT_URL": proxy.url}, cold=True) as service:
        held = proxy.on("hold", "UploadPart", "model.safetensors", times=3)
        service.start_api(workers=1)
        job_id = service.submit(recipe)
        stops = {signal.SIGINT: 0, signal.SIGHUP: 0, signal.SIGKILL: -signal.SIGKILL}
        for number, (stop, status) in enumerate(stops.items(), 1):
            held.wait(number)
            assert [name for name in bucket.names("out") if name[0] != "."] == [MARKER]
            os.killpg(service.api.pid, stop)  # as a terminal does
            assert service.api.wait(60) == status
            wait_until(lambda: not service.processes(), "every process to end")
            assert (bucket.names("out"), bucket.open_uploads()) == ([], [])
            service.start_api(workers=1)

        job = service.finished(job_id)
        assert (job["status"], job["attempt"]) == ("succeeded", 1)
        assert [event["type"] for event in service.events(job_id)].count("handed_back") == 3
        assert_identical(read_model(bucket.download("out", tmp_path / "out")), example_weights())
        assert "Traceback" not in service.log
