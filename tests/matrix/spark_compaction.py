"""Spark compacts a v3 table under a running worker, and then the mirror does. Rows and their ids must stay."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from engines import collect, start_spark
from mirror import BINARY, catch_up, configure, difference, expected_of, records_of

TABLE = "lake.public.things"
STEPS = 12


def await_committed(folder: Path, worker: subprocess.Popen[bytes], records: int) -> None:
    while True:
        assert worker.poll() is None, (folder / "log").read_text()
        reply = subprocess.run(
            [BINARY, "status", "--json"], cwd=folder, capture_output=True, check=False
        ).stdout
        if reply and sum(json.loads(reply)["records"].values()) >= records:
            return
        time.sleep(0.2)


def try_compacting(spark: Any) -> bool:
    """Spark gives up if a commit of ours has deleted from one of its inputs."""
    try:
        spark.sql(
            f"CALL lake.system.rewrite_data_files(table => '{TABLE}', options => map('rewrite-all', 'true'))"
        )
    except Exception as error:
        if "Cannot commit" not in str(error):
            raise
        return False
    return True


def lineage(spark: Any, scratch: Path) -> pa.Table:
    rows = collect(spark.sql(f"SELECT id, _row_id, _last_updated_sequence_number FROM {TABLE}"), scratch)
    assert len(set(rows["_row_id"].to_pylist()) - {None}) == len(rows), "each row has an id of its own"
    return rows


def data_files(spark: Any) -> set[str]:
    return {row[0] for row in spark.sql(f"SELECT DISTINCT _file FROM {TABLE}").collect()}


def run(workload: Path, scratch: Path) -> str:
    folder, url = scratch / "raced", f"{os.environ['TEST_JAVA']}/iceberg"
    settings = [
        "commit.interval = '200ms'",
        f"sink.url = '{url}'\nsink.location = 'file://{folder}/lake'",
        "sink.catalog = 'rest'\nsink.warehouse = 'matrix'\nsink.deletes = 'vector'\nsink.rewrite_below = 0",
    ]
    configure(folder, workload, settings)
    (folder / "stream").mkdir()
    catalog = {"type": "rest", "uri": url, "warehouse": "matrix", "cache-enabled": "false"}
    lake = {f"spark.sql.catalog.lake.{name}": value for name, value in catalog.items()}
    spark = start_spark(scratch, lake | {"spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog"})

    records = records_of(workload)
    step, compactions = len(records) // STEPS + 1, 0
    with open(folder / "log", "wb") as log:
        worker = subprocess.Popen([BINARY, "run"], cwd=folder, stderr=log)
    try:
        for number, first in enumerate(range(0, len(records), step)):
            (folder / "next").write_bytes(b"\n".join(records[first : first + step]) + b"\n")
            (folder / "next").rename(folder / f"stream/{number:02}.jsonl")
            # Some compactions race our commit, and some follow it.
            if number % 4 == 1:
                compactions += try_compacting(spark)
            await_committed(folder, worker, min(first + step, len(records)))
            if number % 4 == 2:
                compactions += try_compacting(spark)
    finally:
        worker.terminate()
        worker.wait()
    log_text = (folder / "log").read_text()
    assert compactions > 0 and "following another writer" in log_text and "ERROR" not in log_text, log_text

    before, files = lineage(spark, scratch), data_files(spark)
    configure(folder, workload, [*settings, "sink.purge_deleted_after = '0s'"])
    catch_up(folder)
    assert data_files(spark) != files, "the mirror has compacted the table"
    assert (wrong := difference(lineage(spark, scratch), before)) is None, wrong
    for name, wanted in expected_of(workload).items():
        assert (wrong := difference(collect(spark.table(f"lake.{name}"), scratch), wanted)) is None, wrong
    spark.stop()
    return f"exact after {compactions} compactions by Spark; {len(before)} row ids outlived the mirror's own"
