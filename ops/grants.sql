-- Each stage's least privileges on the ledger. Run this after every `streams ledger migrate`, as
-- the tables' owner or a superuser; making the roles needs CREATEROLE. It is safe to run again.
--
--     psql "$STREAMS_DATABASE_URL" -f ops/grants.sql
--
-- The roles cannot log in. Give each service a login of its own:
--
--     CREATE ROLE inventory_writer LOGIN PASSWORD '...' IN ROLE streams_ledger_writer;

DO $$
DECLARE
    name TEXT;
BEGIN
    FOREACH name IN ARRAY
        ARRAY['streams_poller', 'streams_differ', 'streams_ledger_writer', 'streams_reader']
    LOOP
        IF to_regrole(name) IS NULL THEN
            EXECUTE format('CREATE ROLE %I NOLOGIN', name);
        END IF;
        EXECUTE format('GRANT USAGE ON SCHEMA streams TO %I', name);
        EXECUTE format('GRANT SELECT ON streams.migrations, streams.epochs TO %I', name);
    END LOOP;
END $$;

-- Whichever stage starts first records a new feed's first epoch, and chains that decision.
GRANT SELECT, INSERT ON streams.decisions TO streams_poller, streams_differ, streams_ledger_writer;
GRANT INSERT ON streams.epochs TO streams_poller, streams_differ, streams_ledger_writer;

-- Every service says what is wrong with it, for `streams status`.
GRANT SELECT, INSERT, UPDATE, DELETE ON streams.findings
    TO streams_poller, streams_differ, streams_ledger_writer;

GRANT SELECT, INSERT, UPDATE, DELETE ON streams.reviews, streams.review_keys TO streams_poller;
GRANT SELECT ON streams.polls, streams.holds TO streams_poller;
GRANT SELECT, INSERT, UPDATE ON streams.scopes, streams.outlines TO streams_poller;
GRANT SELECT, INSERT, UPDATE, DELETE ON streams.parked, streams.leases TO streams_poller;

-- For scopes that follow another feed's keys. It cannot read that feed's rows.
GRANT SELECT (feed, epoch, partition, seq, scope, key, op) ON streams.entries TO streams_poller;
GRANT DELETE ON streams.scopes TO streams_poller;

-- To rebuild its state where retention has removed deltas or reports.
GRANT SELECT ON streams.entries, streams.stored_entries, streams.entry_runs, streams.polls
    TO streams_differ;

GRANT SELECT ON streams.entries TO streams_ledger_writer;
GRANT SELECT, INSERT ON streams.stored_entries, streams.entry_runs, streams.entry_blocks
    TO streams_ledger_writer;
GRANT SELECT, INSERT ON streams.policies, streams.polls TO streams_ledger_writer;
GRANT SELECT, INSERT, UPDATE ON streams.quarantine, streams.writer_offsets TO streams_ledger_writer;
-- After a restore, it removes the quarantined rows of keys that were erased since.
GRANT DELETE ON streams.quarantine TO streams_ledger_writer;

-- The poller applies the retention of reports and quarantine.
GRANT UPDATE (kept), DELETE ON streams.polls TO streams_poller;
GRANT SELECT, DELETE ON streams.quarantine TO streams_poller;

-- Not `parked`, which holds the content of rows that are under a legal hold.
GRANT SELECT ON ALL TABLES IN SCHEMA streams TO streams_reader;
REVOKE SELECT ON streams.parked FROM streams_reader;

-- A subscriber keeps a copy of its position, since Kafka forgets an idle group.
GRANT INSERT, UPDATE ON streams.group_positions TO streams_reader;

-- A sink reads like any reader, and keeps its own position and dead letters.
DO $$
BEGIN
    IF to_regrole('streams_sink') IS NULL THEN
        CREATE ROLE streams_sink NOLOGIN IN ROLE streams_reader;
    END IF;
END $$;
GRANT SELECT, INSERT, UPDATE, DELETE
    ON streams.sinks, streams.dead_letters, streams.leases, streams.findings TO streams_sink;

-- An operator approves, pauses and removes, and acts for a sink. It cannot write an entry.
DO $$
BEGIN
    IF to_regrole('streams_operator') IS NULL THEN
        CREATE ROLE streams_operator NOLOGIN IN ROLE streams_sink;
    END IF;
END $$;
GRANT INSERT ON streams.decisions TO streams_operator;
GRANT INSERT, UPDATE, DELETE ON streams.reviews TO streams_operator;
GRANT DELETE ON streams.review_keys, streams.group_positions TO streams_operator;

-- The auditor reads, and keeps its own results. The eraser can blank an entry's rows and nothing
-- else of it. An erasure goes through the stages, so the eraser has their rights too.
DO $$
BEGIN
    IF to_regrole('streams_auditor') IS NULL THEN
        CREATE ROLE streams_auditor NOLOGIN IN ROLE streams_reader;
    END IF;
    IF to_regrole('streams_eraser') IS NULL THEN
        CREATE ROLE streams_eraser NOLOGIN
            IN ROLE streams_reader, streams_poller, streams_differ, streams_ledger_writer;
    END IF;
END $$;
GRANT INSERT ON streams.merkle_blocks TO streams_auditor;
GRANT INSERT, UPDATE, DELETE ON streams.audits, streams.leases, streams.findings TO streams_auditor;
GRANT UPDATE (before, after) ON streams.stored_entries TO streams_eraser;
