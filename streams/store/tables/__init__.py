"""The working tables beside the ledger, which are not chained."""
