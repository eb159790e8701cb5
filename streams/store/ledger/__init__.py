"""The chained record: entries, decisions and polls, and what they add up to."""
