-- The rows of a block share its offset. This orders the quarantine records of one block.
ALTER TABLE quarantine ADD COLUMN row_index INTEGER NOT NULL DEFAULT 0;

-- The differ's digests, packed as streams/core/protocol/digests.py has it. A key's last row is
-- found through the ledger's index of keys.
CREATE TABLE digest_segments (
    number INTEGER PRIMARY KEY,
    checkpoint INTEGER NOT NULL,
    scope TEXT NOT NULL,
    live INTEGER NOT NULL, -- this and `waste` are the scope's totals
    waste INTEGER NOT NULL,
    packed BLOB NOT NULL
);
CREATE INDEX digest_segments_by_scope ON digest_segments (checkpoint, scope, number);

INSERT INTO digest_segments (checkpoint, scope, live, waste, packed)
SELECT checkpoint, scope, max(live), 0, CAST(
    policy || group_concat(key, x'0a') || x'00' || group_concat(digest, '') AS BLOB
)
FROM (
    SELECT checkpoint, key, scope, coalesce(substr(digest, 1, 8), zeroblob(8)) AS policy,
        coalesce(substr(digest, 9, 20), zeroblob(20)) AS digest,
        count(digest) OVER keys AS live, row_number() OVER keys / 5000 AS page
    FROM (SELECT *, json_extract(CAST(key AS TEXT), '$[0]') AS scope FROM state)
    WINDOW keys AS (PARTITION BY checkpoint, scope)
)
GROUP BY checkpoint, scope, page, policy;

DROP TABLE state;
