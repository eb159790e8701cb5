"""What is stored: the ledger with the tables beside it, and the state of the differ."""
