"""dlt's slowly changing dimension, into DuckDB through Parquet: FOLDER FILE."""

import os
import sys
from itertools import islice

import orjson

os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
import dlt

folder, path = sys.argv[1:]


@dlt.resource(write_disposition={"disposition": "merge", "strategy": "scd2"})
def inventory():
    with open(path, "rb") as file:
        while rows := [orjson.loads(line) for line in islice(file, 10_000)]:
            for row in rows:
                del row["fetched_at"]  # dlt hashes the whole row
            yield rows


destination = dlt.destinations.duckdb(f"{folder}/dlt.duckdb")
pipeline = dlt.pipeline("bench", folder, destination=destination, dataset_name="hotels")
pipeline.run(inventory(), loader_file_format="parquet")
