"""Where a differ keeps its state: Redis, or in embedded mode SQLite."""
