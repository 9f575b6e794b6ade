"""Jobs, leases, workers and webhook deliveries, in SQL."""

from ckptforge.ledger.ledger import Ledger

__all__ = ["Ledger"]
