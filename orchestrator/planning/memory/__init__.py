"""The ledger: how much GPU memory a job needs, and for what."""
