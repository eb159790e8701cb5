"""The rows that differ between two files, with no state kept: OLD NEW."""

import json
import sys
from collections import Counter

import duckdb

STATE = "rate currency available min_stay closed_to_arrival meal_plan cancellation"
DIFFERS = " OR ".join(f"old.{name} IS DISTINCT FROM new.{name}" for name in STATE.split())
QUERY = f"""
    SELECT CASE WHEN old.rate IS NULL THEN 'new' WHEN new.rate IS NULL THEN 'deleted'
        ELSE 'changed' END, to_json(old), to_json(new)
    FROM read_ndjson(?) AS old FULL OUTER JOIN read_ndjson(?) AS new
    USING (property_id, room_type_code, rate_plan_code, stay_date)
    WHERE {DIFFERS}
"""
print(json.dumps(Counter(op for op, _, _ in duckdb.execute(QUERY, sys.argv[1:]).fetchall())))
