"""Lag, health and metrics, seen from outside: it needs no stage to be alive."""
