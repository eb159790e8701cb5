"""The rows that differ between two CSV files with the key `id`: OLD NEW."""

import json
import sys
from collections import Counter

import duckdb

QUERY = """
    SELECT CASE WHEN old.id IS NULL THEN 'new' WHEN new.id IS NULL THEN 'deleted'
        ELSE 'changed' END, to_json(old), to_json(new)
    FROM read_csv(?, all_varchar = true) AS old
    FULL OUTER JOIN read_csv(?, all_varchar = true) AS new ON old.id = new.id
    WHERE old IS DISTINCT FROM new
"""
counts = Counter(op for op, _, _ in duckdb.execute(QUERY, sys.argv[1:]).fetchall())
print(json.dumps({op: counts[op] for op in ("new", "changed", "deleted")}))
