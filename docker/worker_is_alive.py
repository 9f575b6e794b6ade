"""A worker has no port to probe. It is healthy while the ledger hears from it."""

import socket
import sys

from ckptforge.ledger import Ledger
from ckptforge.settings import Settings

workers = Ledger(Settings.from_environment()).workers.show().data
if socket.gethostname() not in {worker.host for worker in workers}:
    sys.exit("No worker on this host has checked in.")
