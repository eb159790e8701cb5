CREATE TABLE epochs (
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (feed, epoch)
);

-- Rows and keys are JSON text: a JSON column would respell numbers, or refuse an escaped NUL.
CREATE TABLE entries (
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    partition INTEGER NOT NULL,
    seq BIGINT NOT NULL,
    id TEXT NOT NULL,
    scope TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    op TEXT NOT NULL,
    version BIGINT NOT NULL,
    before TEXT,
    after TEXT,
    changed_fields TEXT NOT NULL,
    fingerprint TEXT,
    previous_fingerprint TEXT,
    policy_id TEXT NOT NULL,
    poll_id TEXT NOT NULL,
    polled_at TEXT COLLATE "C" NOT NULL,
    source_offset BIGINT NOT NULL,
    order_value TEXT,
    document TEXT,
    before_sha256 TEXT,
    after_sha256 TEXT,
    hash TEXT NOT NULL,
    key_crc BIGINT NOT NULL,
    PRIMARY KEY (feed, epoch, partition, seq)
);
-- A key can be longer than an index entry may be.
CREATE INDEX entries_by_key ON entries (key_crc);

CREATE TABLE policies (
    id TEXT COLLATE "C" PRIMARY KEY,
    policy TEXT NOT NULL
);

CREATE TABLE polls (
    id TEXT COLLATE "C" PRIMARY KEY,
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    partition INTEGER NOT NULL,
    poll_id TEXT COLLATE "C" NOT NULL,
    scope TEXT COLLATE "C" NOT NULL,
    outcome TEXT NOT NULL,
    finished_at TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    next_offset BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX polls_by_poll ON polls (poll_id);
CREATE INDEX polls_by_scope ON polls (feed, epoch, scope, finished_at);
CREATE INDEX polls_by_offset ON polls (feed, epoch, partition, next_offset);
CREATE INDEX polls_lost ON polls (feed, epoch, finished_at) WHERE outcome = 'lost';

CREATE TABLE quarantine (
    id TEXT COLLATE "C" PRIMARY KEY,
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    poll_id TEXT COLLATE "C",
    recorded_at TEXT COLLATE "C" NOT NULL,
    subject TEXT COLLATE "C" NOT NULL, -- the same for one row's records from different polls
    record TEXT NOT NULL
);
CREATE INDEX quarantine_by_poll ON quarantine (poll_id);
CREATE INDEX quarantine_by_subject ON quarantine (feed, epoch, subject, recorded_at);

CREATE TABLE holds (
    feed TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    scope TEXT COLLATE "C" NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (feed, number)
);

-- The tables above are append-only. Those below are working memory.

CREATE TABLE scopes (
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    scope TEXT COLLATE "C" NOT NULL,
    poll_id TEXT NOT NULL,
    polled_at TEXT COLLATE "C" NOT NULL,
    settled INTEGER NOT NULL, -- 0 while a poll is open, or if its poller died
    memory TEXT NOT NULL,
    PRIMARY KEY (feed, epoch, scope)
);

CREATE TABLE parked (
    feed TEXT COLLATE "C" NOT NULL,
    epoch INTEGER NOT NULL,
    scope TEXT COLLATE "C" NOT NULL,
    key_sha256 TEXT COLLATE "C" NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (feed, epoch, scope, key_sha256)
);

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME;
END $$;

-- ALWAYS, because an ordinary trigger is skipped under session_replication_role = replica.
DO $$
DECLARE
    name TEXT;
BEGIN
    FOREACH name IN ARRAY ARRAY['epochs', 'entries', 'policies', 'polls', 'quarantine', 'holds']
    LOOP
        EXECUTE format(
            'CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON %I '
            'FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()', name);
        EXECUTE format('ALTER TABLE %I ENABLE ALWAYS TRIGGER append_only', name);
    END LOOP;
END $$;
