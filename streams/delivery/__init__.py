"""How deltas leave: to subscribers, and to the sinks that a feed declares."""
