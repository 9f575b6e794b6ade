"""The records that the API, the ledger and outputs hold, and the wording of messages."""
