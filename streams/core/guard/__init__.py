"""The rules that say whether a snapshot is to be believed."""
