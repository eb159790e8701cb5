CREATE TABLE epochs (
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (feed, epoch)
);

-- Rows and keys are JSON text: a JSON column would respell numbers, or refuse an escaped NUL.
CREATE TABLE entries (
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    partition INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    id TEXT NOT NULL,
    scope TEXT NOT NULL,
    key TEXT NOT NULL,
    op TEXT NOT NULL,
    version INTEGER NOT NULL,
    before TEXT,
    after TEXT,
    changed_fields TEXT NOT NULL,
    fingerprint TEXT,
    previous_fingerprint TEXT,
    policy_id TEXT NOT NULL,
    poll_id TEXT NOT NULL,
    polled_at TEXT NOT NULL,
    source_offset INTEGER NOT NULL,
    order_value TEXT,
    document TEXT,
    before_sha256 TEXT,
    after_sha256 TEXT,
    hash TEXT NOT NULL,
    key_crc INTEGER NOT NULL,
    PRIMARY KEY (feed, epoch, partition, seq)
);
-- A key can be longer than an index entry may be.
CREATE INDEX entries_by_key ON entries (key_crc);

CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    policy TEXT NOT NULL
);

CREATE TABLE polls (
    id TEXT PRIMARY KEY,
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    partition INTEGER NOT NULL,
    poll_id TEXT NOT NULL,
    scope TEXT NOT NULL,
    outcome TEXT NOT NULL,
    finished_at TEXT NOT NULL,
    seq INTEGER NOT NULL,
    next_offset INTEGER NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX polls_by_poll ON polls (poll_id);
CREATE INDEX polls_by_scope ON polls (feed, epoch, scope, finished_at);
CREATE INDEX polls_by_offset ON polls (feed, epoch, partition, next_offset);
CREATE INDEX polls_lost ON polls (feed, epoch, finished_at) WHERE outcome = 'lost';

CREATE TABLE quarantine (
    id TEXT PRIMARY KEY,
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    poll_id TEXT,
    recorded_at TEXT NOT NULL,
    subject TEXT NOT NULL, -- the same for one row's records from different polls
    record TEXT NOT NULL
);
CREATE INDEX quarantine_by_poll ON quarantine (poll_id);
CREATE INDEX quarantine_by_subject ON quarantine (feed, epoch, subject, recorded_at);

CREATE TABLE holds (
    feed TEXT NOT NULL,
    number INTEGER NOT NULL,
    scope TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (feed, number)
);

-- The tables above are append-only. Those below are working memory.

CREATE TABLE scopes (
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    scope TEXT NOT NULL,
    poll_id TEXT NOT NULL,
    polled_at TEXT NOT NULL,
    settled INTEGER NOT NULL, -- 0 while a poll is open, or if its poller died
    memory TEXT NOT NULL,
    PRIMARY KEY (feed, epoch, scope)
);

CREATE TABLE parked (
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    scope TEXT NOT NULL,
    key_sha256 TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (feed, epoch, scope, key_sha256)
);

CREATE TABLE checkpoints (
    number INTEGER PRIMARY KEY,
    feed TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    next_offset INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    UNIQUE (feed, epoch)
);

CREATE TABLE state (
    checkpoint INTEGER NOT NULL,
    key BLOB NOT NULL,
    digest BLOB, -- null for a tombstone
    seq INTEGER NOT NULL, -- of the key's last entry, which holds its row
    PRIMARY KEY (checkpoint, key)
) WITHOUT ROWID;

CREATE TABLE positions (
    feed TEXT NOT NULL,
    subscriber TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (feed, subscriber)
);

CREATE TRIGGER epochs_no_update BEFORE UPDATE ON epochs
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER epochs_no_delete BEFORE DELETE ON epochs
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER entries_no_update BEFORE UPDATE ON entries
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER entries_no_delete BEFORE DELETE ON entries
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER policies_no_update BEFORE UPDATE ON policies
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER policies_no_delete BEFORE DELETE ON policies
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER polls_no_update BEFORE UPDATE ON polls
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER polls_no_delete BEFORE DELETE ON polls
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER quarantine_no_update BEFORE UPDATE ON quarantine
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER quarantine_no_delete BEFORE DELETE ON quarantine
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER holds_no_update BEFORE UPDATE ON holds
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER holds_no_delete BEFORE DELETE ON holds
BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
