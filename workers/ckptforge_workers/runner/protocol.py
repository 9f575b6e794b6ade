"""What passes between a worker and a job's process.

The process sends `Progress`, `MAY_PUBLISH` and at last one `Ending`. The answer to `MAY_PUBLISH` is True or a kill.
"""

from dataclasses import dataclass

from ckptforge.ledger.leases import Lease
from ckptforge.ledger.workers import Identity
from ckptforge.settings import Settings

MAY_PUBLISH = "may publish?"


@dataclass(frozen=True)
class Assignment:
    lease: Lease
    settings: Settings
    worker: Identity
