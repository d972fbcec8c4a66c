"""Mirrors a workload in each delete format, partitioned and not, before and after compaction, and has each
engine read every table. Exits 0 only if every cell that an engine supports is exact."""

import argparse
import itertools
import json
import sqlite3
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import shop
import spark_compaction
from engines import ENGINES, Read
from mirror import catch_up, configure, difference, expected_of, records_of

FORMATS = ("position", "vector", "rewrite")
# It must refuse such a table, and not misread it.
UNSUPPORTED = {("trino", "vector")}
PARTITIONS = [
    "table.order_items.partition_by = ['bucket(4, order_id)']",
    "table.things.partition_by = ['flag', 'bucket(2, id)']",
    "table.'sales.tags'.partition_by = ['truncate(1, a)']",
]
ORDER = "table.things.sort_by = ['born', 'label desc']"


@dataclass
class Cell:
    name: str
    deletes: str
    # Each table's metadata file.
    tables: dict[str, Path]


def mirror(workload: Path, scratch: Path, deletes: str, is_partitioned: bool, is_compacted: bool) -> Cell:
    layout = "partitioned" if is_partitioned else "unpartitioned"
    name = f"{deletes}-{layout}-{'after' if is_compacted else 'before'}"
    # Small files are merged once there are eight.
    commits = 20 if is_compacted else 5
    settings = [
        f"source.path = '{workload}/stream'",
        f"commit = {{ interval = '1h', max_records = {len(records_of(workload)) // commits + 1} }}",
        f"sink = {{ deletes = '{deletes}', rewrite_below = 0 }}",
        ORDER,
    ]
    configure(scratch / name, workload, settings + (PARTITIONS if is_partitioned else []))
    catch_up(scratch / name)
    catalog = sqlite3.connect(scratch / name / "warehouse/catalog.db")
    listing = "SELECT table_namespace || '.' || table_name, metadata_location FROM iceberg_tables"
    tables = {table: Path(location.removeprefix("file://")) for table, location in catalog.execute(listing)}

    histories = [json.loads(file.read_text())["snapshots"] for file in tables.values()]
    summaries = [snapshot["summary"] for snapshots in histories for snapshot in snapshots]
    has_deletes = any(snapshots[-1]["summary"]["total-delete-files"] != "0" for snapshots in histories)
    assert has_deletes == (deletes != "rewrite"), name
    # Commits that rewrite files also merge them, and leave a compaction nothing to do.
    has_merged = deletes == "rewrite" or any(summary["operation"] == "replace" for summary in summaries)
    assert has_merged or not is_compacted, name
    return Cell(name, deletes, tables)


def judge(engine: str, read: Read, cell: Cell, workload: Path) -> str:
    for table, wanted in expected_of(workload).items():
        try:
            found = read(cell.tables[table])
        except Exception as error:  # noqa: BLE001, since each engine has its own
            if (engine, cell.deletes) in UNSUPPORTED:
                return f"refused: {error!s:.100}"
            return f"FAILED on {table}: {error!s:.700}"
        if wrong := difference(found, wanted):
            return f"FAILED on {table}: {wrong}"
    return "exact"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", choices=list(ENGINES), help="default: all")
    parser.add_argument("--transactions", type=int, default=10_000, help="of the generated workload")
    parser.add_argument(
        "--workload", type=Path, help="another with its tables: schema.sql, stream/, expected/"
    )
    arguments = parser.parse_args()
    engines = arguments.engines or list(ENGINES)
    has_failed = False
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        workload = (arguments.workload or scratch / "shop").resolve()
        if not arguments.workload:
            shop.write(workload, arguments.transactions)
        cases = itertools.product(FORMATS, (False, True), (False, True))
        cells = [mirror(workload, scratch, *case) for case in cases]
        for engine in engines:
            with ENGINES[engine](scratch) as read:
                for cell in cells:
                    verdict = judge(engine, read, cell, workload)
                    has_failed |= verdict.startswith("FAILED")
                    print(f"{engine:11}{cell.name:32}{verdict}", flush=True)
        if "spark" in engines:
            print(spark_compaction.run(workload, scratch))
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
