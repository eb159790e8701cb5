"""Stage 1: reads a source, and writes each poll to the snapshots log."""
