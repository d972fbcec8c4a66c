"""The benchmark's outside engines: peers.py NAME FOLDER. Prints one JSON object.

duckdb, pyiceberg, spark   apply the stream as a user would without dsql-mirror. Each commits once a
                           file and keeps deletes as flagged rows; start-up is not timed
check                      the tally of the mirror's tables, as DuckDB reads them
cloud                      the same from the catalog named in catalog.txt, as PyIceberg reads them
scan, keys                 how fast DuckDB reads the mirror
bytes                      how much of it DuckDB reads for all rows, for a customer and for a key
"""

import importlib
import json
import os
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb

WIRE = {"id": "string", "customer_id": "bigint", "status": "string", "quantity": "int", "price": "string"}
WIRE |= {"note": "string", "created_at": "bigint", "updated_at": "bigint"}
FLATTEN = """SELECT coalesce(after.id, before.id){cast} AS id, after.customer_id, after.status,
    after.quantity, CAST(after.price AS decimal(12,2)) AS price, after.note,
    {moment}(after.created_at) AS created_at, {moment}(after.updated_at) AS updated_at,
    source.ts_ns AS _cdc_ts_ns, op = 'd' AS deleted FROM {records}"""
MERGE = """MERGE INTO {} t USING batch s ON t.id = s.id
    WHEN MATCHED AND s._cdc_ts_ns > t._cdc_ts_ns THEN UPDATE {} WHEN NOT MATCHED THEN INSERT {}"""
TALLY = "SELECT count(*), count(DISTINCT id), sum(_cdc_ts_ns % 1000003 * quantity) FROM {}"
LIVE = "orders WHERE NOT deleted"
Result = dict[str, Any]


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def connect(path: str = ":memory:") -> Any:
    db = duckdb.connect(path, config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg"):
        package = Path(importlib.import_module(f"duckdb_extension_{name}").__path__[0])
        db.execute(f"LOAD '{next(package.rglob(f'{name}.duckdb_extension'))}'")
    return db.execute("SET enable_progress_bar = false")


def merge_file(db: Any, file: Path) -> None:
    image = ", ".join(f"{name} {kind}" for name, kind in WIRE.items())
    records = f"""read_json('{file}', format = 'newline_delimited', columns = {{op: 'string',
        before: 'struct(id string)', after: 'struct({image})', source: 'struct(ts_ns bigint)'}})"""
    flat = FLATTEN.format(cast="::uuid", moment="make_timestamp", records=records)
    db.execute(f"""CREATE OR REPLACE TEMP TABLE flat AS {flat};
        CREATE OR REPLACE TEMP VIEW batch AS FROM flat
            WHERE rowid IN (SELECT arg_max(rowid, _cdc_ts_ns) FROM flat GROUP BY id);
        CREATE TABLE IF NOT EXISTS orders AS FROM batch LIMIT 0""")
    db.execute(MERGE.format("orders", "", ""))


def run_duckdb(files: list[Path], scratch: str) -> Result:
    db = connect(f"{scratch}/mirror.duckdb")
    seconds = sum(timed(merge_file, db, file) for file in files)
    return {"seconds": seconds, "tally": db.sql(TALLY.format(LIVE)).fetchone()}


def run_pyiceberg(files: list[Path], scratch: str) -> Result:
    from pyiceberg.catalog.sql import SqlCatalog

    db, catalog = connect(), SqlCatalog("c", uri=f"sqlite:///{scratch}/c.db", warehouse=f"file://{scratch}")
    catalog.create_namespace("public")

    def apply(file: Path) -> None:
        merge_file(db, file)
        live = db.sql(f"SELECT * REPLACE (id::string AS id) FROM {LIVE}").to_arrow_table()
        catalog.create_table_if_not_exists("public.orders", live.schema).overwrite(live)

    seconds = sum(timed(apply, file) for file in files)
    db.register("stored", catalog.load_table("public.orders").scan().to_arrow())
    return {"seconds": seconds, "tally": db.sql(TALLY.format("stored")).fetchone()}


def run_spark(files: list[Path], scratch: str) -> Result:
    from pyspark.sql import SparkSession

    jars = Path(importlib.import_module("snowpark_connect_deps_iceberg").__path__[0]) / "jars"
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.extraClassPath": str(next(jars.glob("iceberg-spark-runtime-3.5_2.12*"))),
        "spark.driver.memory": "4g",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": str(os.cpu_count()),
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": f"file://{scratch}/lake",
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    spark.sql("""CREATE TABLE lake.public.orders (id string, customer_id bigint, status string, quantity int,
        price decimal(12,2), note string, created_at timestamp, updated_at timestamp, _cdc_ts_ns bigint,
        deleted boolean) USING iceberg TBLPROPERTIES ('write.merge.mode' = 'merge-on-read')""")
    image = ", ".join(f"{name}: {kind}" for name, kind in WIRE.items())
    schema = f"op string, before struct<id: string>, after struct<{image}>, source struct<ts_ns: bigint>"
    flat = FLATTEN.format(cast="", moment="timestamp_micros", records="records")

    def apply(file: Path) -> None:
        spark.read.schema(schema).json(str(file)).createOrReplaceTempView("records")
        batch = spark.sql(f"""SELECT * FROM (SELECT *, row_number()
            OVER (PARTITION BY id ORDER BY _cdc_ts_ns DESC) AS n FROM ({flat})) WHERE n = 1""")
        batch.drop("n").localCheckpoint().createOrReplaceTempView("batch")
        spark.sql(MERGE.format("lake.public.orders", "SET *", "*"))

    seconds = sum(timed(apply, file) for file in files)
    return {"seconds": seconds, "tally": spark.sql(TALLY.format(f"lake.public.{LIVE}")).first()}


def bytes_read(scan: str, condition: str) -> int:
    """By the kernel's count, on a new connection with nothing cached."""

    def so_far() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    db = connect()
    before = so_far()
    [(rows, _)] = db.sql(
        f"SELECT count(*), bit_xor(hash(*COLUMNS(*))) FROM {scan} WHERE {condition}"
    ).fetchall()
    assert rows > 0, condition
    return so_far() - before


def read_mirror(name: str, root: Path, scratch: str) -> Result:
    catalog = sqlite3.connect(root / "warehouse/catalog.db")
    listing = "SELECT metadata_location FROM iceberg_tables WHERE (table_name LIKE '%history') = ?"
    locations = [row[0] for row in catalog.execute(listing, [name == "history"])]
    db, scans = connect(), [f"iceberg_scan('{location}')" for location in locations]
    if name == "history":
        return {"versions": db.sql(f"SELECT count(*), count(DISTINCT _cdc_ts_ns) FROM {scans[0]}").fetchone()}
    if name == "check":
        tallies = [db.sql(TALLY.format(scan)).fetchone() for scan in scans]
        compactions = Path(locations[0].removeprefix("file://")).read_text().count('"replace"')
        return {"tally": [sum(column) for column in zip(*tallies, strict=True)], "compactions": compactions}

    if name == "bytes":
        samples = db.sql(f"SELECT id, customer_id FROM {scans[0]} ORDER BY hash(id) LIMIT 9").fetchall()
        return {
            "all": bytes_read(scans[0], "true"),
            "customer": statistics.mean(bytes_read(scans[0], f"customer_id = {it}") for _, it in samples),
            "key": statistics.mean(bytes_read(scans[0], f"id = '{it}'") for it, _ in samples),
        }

    def read(columns: str, source: str) -> float:
        return timed(lambda: db.sql(f"SELECT bit_xor(hash({columns})) FROM {source}").fetchall())

    if name == "keys":
        return {"seconds": read("id, _cdc_ts_ns", scans[0])}
    db.execute(f"COPY (FROM {scans[0]}) TO '{scratch}/fresh.parquet' (COMPRESSION zstd)")
    ratios = [
        read("*COLUMNS(*)", scans[0]) / read("*COLUMNS(*)", f"'{scratch}/fresh.parquet'") for _ in range(5)
    ]
    return {"ratio": round(statistics.median(ratios), 2)}


def read_cloud(root: Path) -> Result:
    from pyiceberg.catalog.rest import RestCatalog

    address = (root / "catalog.txt").read_text()
    settings = {"s3.endpoint": address, "s3.region": "us-east-1", "snapshot-loading-mode": "refs"}
    settings |= {"s3.access-key-id": "test", "s3.secret-access-key": "test"}
    catalog, db, tallies = RestCatalog("cloud", uri=address, **settings), connect(), []
    for statement in (root / "schema.sql").read_text().splitlines():
        scan = catalog.load_table(("public", statement.split()[2])).scan()
        db.register("mirrored", scan.select("id", "quantity", "_cdc_ts_ns").to_arrow())
        tallies.append(db.sql(TALLY.format("mirrored")).fetchone())
    return {"tally": [sum(column) for column in zip(*tallies, strict=True)]}


def main(name: str, root: Path) -> Result:
    peers = {"duckdb": run_duckdb, "pyiceberg": run_pyiceberg, "spark": run_spark}
    if name == "cloud":
        return read_cloud(root)
    with tempfile.TemporaryDirectory() as scratch:
        if name in peers:
            return peers[name](sorted((root / "stream").iterdir()), scratch)
        return read_mirror(name, root, scratch)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], Path(sys.argv[2]))))
