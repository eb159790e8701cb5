"""Stage 3: the ledger writer appends each delta to the ledger, once and in order."""
