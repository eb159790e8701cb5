"""Subscribers that we run ourselves."""
