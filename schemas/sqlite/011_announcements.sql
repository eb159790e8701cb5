-- What a sink of findings has told, and has yet to tell.
ALTER TABLE sinks ADD COLUMN announced TEXT;
