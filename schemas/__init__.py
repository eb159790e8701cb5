"""Avro schemas and SQL migrations, installed as `streams.schemas`."""
