-- The rows of a block share its offset. This orders the quarantine records of one block.
ALTER TABLE quarantine ADD COLUMN row_index INTEGER NOT NULL DEFAULT 0;
