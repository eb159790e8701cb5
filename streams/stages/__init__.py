"""The three stages. A row goes from the poller to the differ, and its delta to the writer."""
