import pytest

pytest.register_assert_rewrite("tests.system.faults.cluster", "tests.system.faults.trial")

from tests.system.faults.cluster import assert_no_secret, running_cluster  # noqa: E402
from tests.system.faults.trial import Trial  # noqa: E402


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory, postgresql, seaweedfs):
    """A worker is slow to start, so a module shares one service, with the module's SETTINGS."""
    settings = getattr(request.module, "SETTINGS", {})
    with running_cluster(tmp_path_factory.mktemp("cluster"), postgresql, seaweedfs, **settings) as cluster:
        yield cluster


@pytest.fixture
def trial(cluster, bucket, tmp_path):
    cluster.keep_workers(1)
    seen = len(cluster.log)
    yield Trial(cluster, bucket, tmp_path)
    cluster.proxy.reset()
    print(cluster.log[seen:])
    assert_no_secret(cluster.log)
