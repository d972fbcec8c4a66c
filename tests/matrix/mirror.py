"""A folder in which the binary mirrors a workload, and whether what an engine reads is right."""

import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from engines import connect_duckdb

BINARY = os.environ["MIRROR_BINARY"]
DB = connect_duckdb()


def configure(folder: Path, workload: Path, settings: list[str]) -> None:
    folder.mkdir(exist_ok=True)
    common = [f"schema.file = '{workload}/schema.sql'", "http.listen = '127.0.0.1:0'"]
    (folder / "mirror.toml").write_text("\n".join(common + settings))


def catch_up(folder: Path) -> None:
    quiet = os.environ | {"RUST_LOG": "error"}
    subprocess.run([BINARY, "run", "--until-caught-up"], cwd=folder, env=quiet, check=True)


def records_of(workload: Path) -> list[bytes]:
    return [line for file in sorted(workload.glob("stream/*")) for line in file.read_bytes().splitlines()]


def expected_of(workload: Path) -> dict[str, pa.Table]:
    return {file.stem: pq.read_table(file) for file in sorted(workload.glob("expected/*.parquet"))}


def difference(found: pa.Table, wanted: pa.Table) -> str | None:
    """Engines name types differently, so each column is first cast, without loss, to the one wanted."""
    DB.register("found", found.select(wanted.column_names).cast(wanted.schema))
    DB.register("wanted", wanted)
    missing = DB.sql("FROM wanted EXCEPT ALL FROM found").to_arrow_table()
    extra = DB.sql("FROM found EXCEPT ALL FROM wanted").to_arrow_table()
    if not missing and not extra:
        return None
    examples = [f"{rows[:1].to_pylist()!s:.700}" for rows in (missing, extra)]
    return f"{len(missing)} rows are missing, as {examples[0]}, and {len(extra)} are extra, as {examples[1]}"
