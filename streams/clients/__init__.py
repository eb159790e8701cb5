"""The one wrapper of each client library."""
