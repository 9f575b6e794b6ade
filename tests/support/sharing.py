"""How the suite is spread over processes, so that what is slow to start starts once."""

from contextlib import suppress

import pytest
from xdist.scheduler import LoadScopeScheduling

from tests.support.servers import MissingProgram, SeaweedFS

# The tests of each group share a service. Those that mostly wait come first, so that the others fill the gaps.
GROUPS = [
    ("tests/service/hooks/",),
    ("tests/service/dashboard/",),
    ("tests/system/faults/test_crashes",),
    ("tests/system/faults/test_load",),
    ("tests/system/faults/test_outages",),
    ("tests/service/client/", "tests/service/cli/"),
]
_PORTS = pytest.StashKey()


def _group_of(test):
    return next((number for number, starts in enumerate(GROUPS) if test.startswith(starts)), None)


class ByGroupOrFile(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        return nodeid.partition("::")[0] if (group := _group_of(nodeid)) is None else str(group)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return ByGroupOrFile(config, log)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """One store for all the processes, which gets ready while they collect."""
    if "not server" in config.option.markexpr:
        return
    store = SeaweedFS()
    config.add_cleanup(store.__exit__)
    with suppress(MissingProgram):  # each test that needs it says so
        store.launch()
        config.stash[_PORTS] = store.ports


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["seaweedfs"] = node.config.stash.get(_PORTS, None)


@pytest.fixture(scope="session")
def seaweedfs(request):
    with SeaweedFS(getattr(request.config, "workerinput", {}).get("seaweedfs")) as server:
        yield server


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: len(GROUPS) if (group := _group_of(item.nodeid)) is None else group)
