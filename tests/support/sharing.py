"""How the suite is spread over processes, so that what is slow to start starts once."""

import gc
import shlex
from contextlib import suppress

import pytest
import torch
from xdist.scheduler import LoadScopeScheduling

from ckptforge_workers.description.client import start_helper
from tests.support import warm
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
def pytest_xdist_setupnodes(config, specs):
    """What all the processes share, which gets ready while they collect."""
    start_helper()
    if "not server" in config.option.markexpr:
        return
    if warm.CAN_FORK:
        warm.start("service")
        for spec in specs:
            spec.python = shlex.join(warm.python("training"))
    store = SeaweedFS()
    config.add_cleanup(store.__exit__)
    with suppress(MissingProgram):  # each test that needs it says so
        store.start()
        config.stash[_PORTS] = store.ports


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["seaweedfs"] = node.config.stash.get(_PORTS, None)


@pytest.fixture(scope="session")
def seaweedfs(request):
    with SeaweedFS(getattr(request.config, "workerinput", {}).get("seaweedfs")) as server:
        yield server


def pytest_collection_modifyitems(items):
    gc.freeze()
    items.sort(key=lambda item: len(GROUPS) if (group := _group_of(item.nodeid)) is None else group)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Random tensors must not depend on which tests the process happened to get before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Training frameworks ask for full collections, and each would walk the million objects that imports have made."""
    gc.collect()
    gc.freeze()
