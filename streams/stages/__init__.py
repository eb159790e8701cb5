"""The three stages, and the embedded run: the wiring of the core to its I/O."""
