"""The differ's state: in Redis, or beside the ledger in embedded mode."""
