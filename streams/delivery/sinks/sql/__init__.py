"""The `sql` sink: a table that equals the source, and a table of its history."""
