"""Reading the deltas: `subscribe` and `tail`."""
