"""The one wrapper of the HTTP client."""
