"""What dlt's last load changed: FOLDER. It is not timed."""

import json
import sys

import duckdb

QUERY = """
    WITH last AS (SELECT max(_dlt_valid_from) AS loaded FROM hotels.inventory), touched AS (
        SELECT bool_or(_dlt_valid_from = loaded) AS began,
            coalesce(bool_or(_dlt_valid_to = loaded), false) AS ended
        FROM hotels.inventory, last GROUP BY property_id, room_type_code, rate_plan_code, stay_date
    )
    SELECT count(*) FILTER (began AND NOT ended), count(*) FILTER (began AND ended),
        count(*) FILTER (ended AND NOT began)
    FROM touched
"""
counts = duckdb.connect(f"{sys.argv[1]}/dlt.duckdb").execute(QUERY).fetchone()
print(json.dumps(dict(zip(("new", "changed", "deleted"), counts, strict=True))))
