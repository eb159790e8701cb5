-- The databases that a SQL sink has written to, so that an erasure can name the earlier ones.
ALTER TABLE sinks ADD COLUMN databases TEXT;
