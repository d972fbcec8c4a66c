"""Reads and changes mirrored tables with engines that we did not write.

    readers.py rows CATALOG TABLE      rows as JSON lines, if PyIceberg and DuckDB agree on them
    readers.py facts CATALOG TABLE     the table's metadata and files, as one JSON object
    readers.py lineage CATALOG TABLE   each row's id and v3 lineage, as DuckDB reads them
    readers.py history CATALOG TABLE   each snapshot's summary and rows, one a line
    readers.py ACTION CATALOG TABLE    rewrite, expire, tag, untag, roll_back, drop, append, forbid_gc or create
    readers.py sql STATEMENTS          DuckDB's result as JSON lines
    readers.py query CATALOG SQL TABLE…  the same, with these tables under their names
    readers.py decode FOLDER           what each file below it holds, with Parquet and Avro decoded
    readers.py serve                   for each line [CATALOG, TABLE]: its rows, and all that its local files hold

CATALOG is a JSON object of PyIceberg properties.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from pyiceberg.avro.file import AvroFile
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.io.pyarrow import PyArrowFileIO


def connect() -> Any:
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg"):
        package = Path(importlib.import_module(f"duckdb_extension_{name}").__path__[0])
        db.execute(f"LOAD '{next(package.rglob(f'{name}.duckdb_extension'))}'")
    db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return db


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def as_json(relation: Any) -> list[str]:
    """Integers, booleans and text stay as they are; DuckDB spells out the rest."""
    plain = ("INTEGER", "BIGINT", "BOOLEAN")
    columns = [
        quoted(name) + ("" if str(kind) in plain else "::VARCHAR")
        for name, kind in zip(relation.columns, relation.types, strict=True)
    ]
    rows = relation.project(", ".join(columns)).fetchall()
    return sorted(json.dumps(dict(zip(relation.columns, row, strict=True))) for row in rows)


def rows(table: Any) -> list[str]:
    db = connect()
    found = as_json(db.from_arrow(table.scan().to_arrow()))
    # DuckDB would have to download an extension to read S3.
    if table.metadata_location.startswith("file:"):
        scan = f"iceberg_scan('{table.metadata_location}')"
        assert as_json(db.sql(f"FROM {scan}")) == found, "the readers disagree"
        check_bounds(db, scan)
    return found


def check_bounds(db: Any, scan: str) -> None:
    """A filtered scan trusts each file's bounds, and loses rows if they are wrong."""
    everything = db.sql(f"FROM {scan}")
    everything.create("everything")
    for name, kind in zip(everything.columns, everything.types, strict=True):
        for extreme in () if str(kind) in ("FLOAT", "DOUBLE") else ("min", "max"):
            db.execute(f"SET VARIABLE edge = (SELECT {extreme}({quoted(name)}) FROM everything)")
            query = f"SELECT count(*) FROM {{}} WHERE {quoted(name)} = getvariable('edge')"
            counts = [db.sql(query.replace("{}", source, 1)).fetchall() for source in (scan, "everything")]
            assert counts[0] == counts[1], f"the bounds of {name} are wrong"


def facts(table: Any) -> dict[str, Any]:
    snapshot = table.current_snapshot()
    manifests = snapshot.manifests(table.io)
    files = [entry.data_file for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]
    return {
        # PyIceberg's own method refuses v3, though it reads it.
        "metadata": json.loads(BaseModel.model_dump_json(table.metadata, by_alias=True, exclude_none=True)),
        "summary": snapshot.summary.additional_properties,
        "manifests": len(manifests),
        "data_files": sum(file.content == 0 for file in files),
        "delete_files": sum(file.content != 0 for file in files),
        "files": [
            {"path": file.file_path, "rows": file.record_count, "sort_order": file.sort_order_id}
            for file in files
        ],
    }


def change(action: str, catalog: Catalog, name: tuple[str, ...]) -> None:
    if action == "create":
        catalog.create_namespace_if_not_exists(name[0])
        catalog.create_table(name, pa.schema([("id", pa.int32()), ("note", pa.string())]))
        return
    table = catalog.load_table(name)
    if action == "rewrite":
        table.overwrite(table.scan().to_arrow().cast(table.schema().as_arrow()))
    elif action == "append":
        table.append(pa.Table.from_pylist([{"id": 999}], table.schema().as_arrow()))
    elif action == "copy_row":
        table.append(table.scan(limit=1).to_arrow().cast(table.schema().as_arrow()))
    elif action == "forbid_gc":
        table.transaction().set_properties({"gc.enabled": "false"}).commit_transaction()
    elif action == "expire":
        old = [snapshot.snapshot_id for snapshot in table.snapshots() if snapshot != table.current_snapshot()]
        table.maintenance.expire_snapshots().by_ids(old).commit()
    elif action == "tag":
        table.manage_snapshots().create_tag(table.metadata.current_snapshot_id or 0, "kept").commit()
    elif action == "untag":
        table.manage_snapshots().remove_tag("kept").commit()
    elif action == "roll_back":
        first = min(table.snapshots(), key=lambda snapshot: int(snapshot.sequence_number or 0))
        table.manage_snapshots().rollback_to_snapshot(first.snapshot_id).commit()
    else:
        assert action == "drop", action
        catalog.drop_table(name)


def query(catalog: Catalog, statements: str, tables: tuple[str, ...]) -> list[str]:
    db = connect()
    for name in tables:
        scan = f"iceberg_scan('{catalog.load_table(name).metadata_location}')"
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {name.split('.')[0]}; CREATE VIEW {name} AS FROM {scan}")
    return as_json(db.sql(statements))


def decode(file: Path) -> str:
    """Bounds are bytes in a manifest, and Python spells those out."""
    if file.suffix == ".parquet":
        return str((pq.read_table(file).to_pylist(), pq.read_metadata(file).to_dict()))
    if file.suffix == ".avro":
        with AvroFile[Any](PyArrowFileIO().new_input(str(file.resolve()))) as records:
            return str(list(records))
    return file.read_bytes().decode(errors="replace")


def serve() -> None:
    """Starting Python and its readers costs more than reading a small table."""
    db = connect()
    for line in sys.stdin:
        properties, name = json.loads(line)
        table = load_catalog("default", **properties).load_table(name)
        found = as_json(db.from_arrow(table.scan().to_arrow()))
        assert as_json(db.sql(f"FROM iceberg_scan('{table.metadata_location}')")) == found, (
            "the readers disagree"
        )
        files = Path(table.location().removeprefix("file://")).rglob("*.parquet")
        ever = [str(pq.read_table(file).to_pylist()) for file in files]
        print(json.dumps({"rows": [json.loads(row) for row in found], "ever": ever}), flush=True)


def main(action: str, *arguments: str) -> list[str]:
    if action == "serve":
        serve()
        return []
    if action == "sql":
        return as_json(connect().sql(arguments[0]))
    if action == "decode":
        return [json.dumps(decode(file)) for file in Path(arguments[0]).rglob("*") if file.is_file()]
    if action == "query":
        return query(load_catalog("default", **json.loads(arguments[0])), arguments[1], arguments[2:])
    catalog, name = load_catalog("default", **json.loads(arguments[0])), tuple(arguments[1].split(".", 1))
    if action == "rows":
        return rows(catalog.load_table(name))
    if action == "lineage":
        scan = f"iceberg_scan('{catalog.load_table(name).metadata_location}')"
        return as_json(connect().sql(f"SELECT id, _row_id, _last_updated_sequence_number FROM {scan}"))
    if action == "facts":
        return [json.dumps(facts(catalog.load_table(name)))]
    if action == "history":
        table: Any = catalog.load_table(name)
        return [
            json.dumps(
                {
                    "summary": snapshot.summary.additional_properties,
                    "rows": table.scan(snapshot_id=snapshot.snapshot_id).to_arrow().to_pylist(),
                }
            )
            for snapshot in sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number)
        ]
    change(action, catalog, name)
    return []


if __name__ == "__main__":
    for line in main(*sys.argv[1:]):
        print(line)
