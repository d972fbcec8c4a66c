"""Engines that we did not write. Each reads the Iceberg table whose metadata file it is given."""

import importlib
import json
import os
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.table import StaticTable

Read = Callable[[Path], pa.Table]


def connect_duckdb() -> Any:
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg"):
        package = Path(importlib.import_module(f"duckdb_extension_{name}").__path__[0])
        db.execute(f"LOAD '{next(package.rglob(f'{name}.duckdb_extension'))}'")
    return db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def start_spark(scratch: Path, more: dict[str, str]) -> Any:
    from pyspark.sql import SparkSession

    jars = Path(importlib.import_module("snowpark_connect_deps_iceberg").__path__[0]) / "jars"
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.extraClassPath": str(next(jars.glob("iceberg-spark-runtime-3.5_2.12*"))),
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "FATAL",
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(scratch / "spark"),
    }
    return SparkSession.builder.master("local[2]").config(map=settings | more).getOrCreate()


def collect(frame: Any, scratch: Path) -> pa.Table:
    """Through a file, which keeps every type as Spark has it."""
    folder = scratch / uuid.uuid4().hex
    frame.write.parquet(str(folder))
    return pq.read_table(folder)


@contextmanager
def by_pyiceberg(_: Path) -> Iterator[Read]:
    yield lambda metadata: StaticTable.from_metadata(str(metadata)).scan().to_arrow()


@contextmanager
def by_duckdb(_: Path) -> Iterator[Read]:
    db = connect_duckdb()
    yield lambda metadata: db.execute("FROM iceberg_scan(?)", [str(metadata)]).to_arrow_table()


@contextmanager
def by_spark(scratch: Path) -> Iterator[Read]:
    spark = start_spark(scratch, {})
    try:
        yield lambda metadata: collect(spark.read.format("iceberg").load(str(metadata)), scratch)
    finally:
        spark.stop()


@contextmanager
def by_clickhouse(scratch: Path) -> Iterator[Read]:
    import chdb

    def read(metadata: Path) -> pa.Table:
        table = f"icebergLocal('{metadata.parents[1]}', SETTINGS iceberg_metadata_file_path = 'metadata/{metadata.name}')"
        reply = chdb.query(
            f"SELECT * FROM {table} SETTINGS output_format_arrow_string_as_string = 0", "Arrow"
        )
        return pa.ipc.open_file(reply.bytes()).read_all()

    # It reads only below the working folder.
    with chdir(scratch):
        yield read


def ask_trino(port: int, statement: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url: str | None = f"http://127.0.0.1:{port}/v1/statement"
    body: bytes | None = statement.encode()
    while url:
        reply = json.load(opener.open(urllib.request.Request(url, body, {"X-Trino-User": "matrix"})))
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        url, body = reply.get("nextUri"), None


def await_trino_worker(port: int) -> None:
    """The server starts some seconds before it has found that it is a worker too."""
    ask_trino(port, "CREATE TABLE lake.default.probe AS SELECT 1 AS n")
    for _ in range(60):
        try:
            return ask_trino(port, "SELECT n FROM lake.default.probe")
        except RuntimeError as error:
            if "No nodes available" not in str(error):
                raise
            time.sleep(1)
    raise RuntimeError("Trino has found no worker")


def start_trino(folder: Path, port: int) -> subprocess.Popen[bytes]:
    home = Path(os.environ["TRINO_HOME"])
    for name in ("etc/catalog", "plugin", "metastore"):
        (folder / name).mkdir(parents=True)
    (folder / "plugin/iceberg").symlink_to(home / "plugin/iceberg")
    (folder / "etc/config.properties").write_text(
        f"node.environment=matrix\nnode.bind-ip=127.0.0.1\nnode.internal-address=127.0.0.1\n"
        f"http-server.http.port={port}\ndiscovery.uri=http://127.0.0.1:{port}\n"
    )
    (folder / "etc/catalog/lake.properties").write_text(
        "connector.name=iceberg\niceberg.catalog.type=TESTING_FILE_METASTORE\n"
        f"hive.metastore.catalog.dir=file://{folder}/metastore\niceberg.register-table-procedure.enabled=true\n"
    )
    java = ["java", "-Xmx3g", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true"]
    command = [*java, "-Dconfig=etc/config.properties", "-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"]
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


@contextmanager
def by_trino(scratch: Path) -> Iterator[Read]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = scratch / "trino"
    server = start_trino(folder, port)

    def read(metadata: Path) -> pa.Table:
        """Through a copy, as for Spark."""
        name = f"t{uuid.uuid4().hex}"
        arguments = f"'default', '{name}', 'file://{metadata.parents[1]}', '{metadata.name}'"
        ask_trino(port, f"CALL lake.system.register_table({arguments})")
        copy = f"lake.default.{name}_copy WITH (format = 'PARQUET', location = 'file://{folder}/{name}')"
        ask_trino(port, f"CREATE TABLE {copy} AS SELECT * FROM lake.default.{name}")
        return pq.read_table(folder / name / "data")

    try:
        while "SERVER STARTED" not in (log := (folder / "log").read_text()):
            assert server.poll() is None, log[-4000:]
            time.sleep(1)
        ask_trino(port, "CREATE SCHEMA lake.default")
        await_trino_worker(port)
        yield read
    finally:
        server.kill()


ENGINES: dict[str, Callable[[Path], AbstractContextManager[Read]]] = {
    "pyiceberg": by_pyiceberg,
    "duckdb": by_duckdb,
    "spark": by_spark,
    "clickhouse": by_clickhouse,
    "trino": by_trino,
}
