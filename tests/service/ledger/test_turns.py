from ckptforge import ConversionError
from ckptforge.ledger.leases import Ending
from tests.support.ledgers import CPU_WORKER, add_job


def test_one_worker_serves_the_keys_in_turn(open_ledger):
    ledger = open_ledger()
    add_job(ledger, owner="carol", device="cuda")  # first in line, and no worker can take it
    added = [add_job(ledger, owner=owner) for owner in ["alice"] * 4 + ["bob"] * 2 + [None]]
    served = []
    while lease := ledger.leases.claim(CPU_WORKER):
        served.append(added.index(lease.job_id))
        ledger.leases.release(lease, Ending(error=ConversionError("corrupt_checkpoint", "")))
    assert served == [0, 4, 6, 1, 5, 2, 3]


def test_a_free_worker_goes_to_the_key_that_has_fewest(open_ledger):
    ledger = open_ledger()
    for _ in range(4):
        add_job(ledger, owner="alice")
    assert [ledger.leases.claim(CPU_WORKER).key.name for _ in range(2)] == ["alice"] * 2
    for _ in range(4):
        add_job(ledger, owner="bob")
    assert [ledger.leases.claim(CPU_WORKER).key.name for _ in range(4)] == ["bob", "bob", "alice", "bob"]
