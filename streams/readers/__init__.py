"""What reads the deltas: subscribers, and the tools that are built on them."""
