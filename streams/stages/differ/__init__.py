"""Stage 2: turns snapshots into deltas, and keeps its state in Redis or SQLite."""
