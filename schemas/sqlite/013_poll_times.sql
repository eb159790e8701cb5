-- Polls are listed by when they began, which for a backfilled one is long before it was loaded.
CREATE INDEX polls_by_beginning
ON polls (feed, epoch, substr(record, instr(record, '"polled_at":"') + 13, 27));
