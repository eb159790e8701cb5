"""From an address to a feed file: what `streams init` does."""
