"""A seeded stream over five tables with every type, and the tables that it must give."""

import base64
import itertools
import json
import random
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Row = dict[str, Any]
TEXTS = ["", "plain", "größe", "注文", "emoji 🧾", 'a "quote"', "back\\slash", "two\nlines", "null"]
TEXTS += ["🧾" * 30]  # sorts last, and is longer than Parquet's truncated statistics


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@dataclass(frozen=True)
class Kind:
    """A PostgreSQL type: how to draw a wire value, and what the mirror must hold for it."""

    sql: str
    arrow: pa.DataType
    draw: Callable[[random.Random], Any]
    decode: Callable[[Any], Any] = lambda wire: wire


def moment(micros: int) -> datetime:
    return datetime(1970, 1, 1) + timedelta(microseconds=micros)


def integer(sql: str, arrow: pa.DataType, bits: int) -> Kind:
    top = 1 << (bits - 1)
    return Kind(sql, arrow, lambda r: r.choice([-top, top - 1, 0, r.randrange(-top, top)]))


def numeric(sql: str, precision: int, scale: int) -> Kind:
    def draw(r: random.Random) -> str:
        digits = str(r.randrange(10 ** r.randint(1, precision))).rjust(scale + 1, "0")
        return f"{r.choice(['', '-'])}{digits[:-scale]}.{digits[-scale:]}"

    return Kind(sql, pa.decimal128(precision, scale), draw, Decimal)


def floating(sql: str, arrow: pa.DataType) -> Kind:
    specials = ["NaN", "Infinity", "-Infinity", 1, 1e-7]
    return Kind(sql, arrow, lambda r: r.choice([*specials, r.randrange(1 << 20) / 64]), float)


def timestamp(sql: str, zone: str | None) -> Kind:
    def draw(r: random.Random) -> int:
        return r.choice([-1, r.randrange(-(2 << 50), 2 << 50)])

    return Kind(sql, pa.timestamp("us", zone), draw, moment)


INT = integer("integer", pa.int32(), 32)
BIGINT = integer("bigint", pa.int64(), 64)
TEXT = Kind("text", pa.string(), lambda r: r.choice(TEXTS))
UUID = Kind("uuid", pa.string(), lambda r: str(uuid.UUID(int=r.getrandbits(128), version=4)))
MONEY = numeric("numeric(12,2)", 12, 2)
TIMESTAMPTZ = timestamp("timestamptz", "UTC")
EVERY_TYPE = {
    "small": integer("smallint", pa.int32(), 16),
    "big": BIGINT,
    "single": floating("real", pa.float32()),
    "wide": floating("double precision", pa.float64()),
    "bare": numeric("numeric", 18, 6),
    "huge": numeric("numeric(38,10)", 38, 10),
    "flag": Kind("boolean", pa.bool_(), lambda r: r.random() < 0.5),
    "label": Kind("varchar(40)", pa.string(), TEXT.draw),
    "blob": Kind(
        "bytea",
        pa.binary(),
        lambda r: base64.b64encode(r.randbytes(r.randrange(20))).decode(),
        base64.b64decode,
    ),
    "born": Kind(
        "date",
        pa.date32(),
        lambda r: r.randrange(-30_000, 30_000),
        lambda days: date(1970, 1, 1) + timedelta(days),
    ),
    "opens": Kind(
        "time",
        pa.string(),
        lambda r: r.randrange(86_400_000_000),
        lambda micros: moment(micros).strftime("%H:%M:%S.%f"),
    ),
    "seen": timestamp("timestamp", None),
    "paid": TIMESTAMPTZ,
    "lasts": Kind("interval", pa.int64(), BIGINT.draw),
    "doc": Kind("json", pa.string(), lambda r: json.dumps({"note": r.choice(TEXTS)})),
}


@dataclass
class Table:
    """A source table and its rows as of the last commit."""

    name: str
    key: list[str]
    columns: dict[str, Kind]
    rows: dict[tuple[Any, ...], tuple[Row, int]] = field(default_factory=dict)

    def ddl(self) -> str:
        lines = [f"{name} {kind.sql}" for name, kind in self.columns.items()]
        lines.append(f"PRIMARY KEY ({', '.join(self.key)})")
        return f"CREATE TABLE {self.name} (\n    " + ",\n    ".join(lines) + "\n);\n"

    def draw(self, r: random.Random, key: tuple[Any, ...]) -> Row:
        row = {n: None if r.random() < 0.1 else k.draw(r) for n, k in self.columns.items()}
        return row | dict(zip(self.key, key))

    def expected(self) -> pa.Table:
        rows = list(self.rows.values())
        columns = {
            name: pa.array(
                [None if row[name] is None else kind.decode(row[name]) for row, _ in rows],
                kind.arrow,
            )
            for name, kind in self.columns.items()
        }
        return pa.table(columns | {"_cdc_ts_ns": pa.array([ts for _, ts in rows], pa.int64())})


Write = tuple[Table, tuple[Any, ...], Row | None]


def shop(r: random.Random, keys: int) -> tuple[list[Table], Iterator[list[Write]]]:
    """Mixed tables. Every transaction keeps sum(accounts.balance) at zero."""
    items = Table(
        "public.order_items",
        ["order_id", "item_id"],
        {"order_id": INT, "item_id": INT, "quantity": INT, "price": MONEY},
    )
    things = Table("public.things", ["id"], {"id": UUID} | EVERY_TYPE)
    tags = Table("sales.tags", ["a", "b"], {"a": TEXT, "b": TEXT})
    accounts = Table("sales.accounts", ["id"], {"id": BIGINT, "balance": BIGINT})
    documents = Table("public.documents", ["id"], {"id": INT, "body": TEXT})
    words = ["a", "ab", "bc", "c", "", "é", "a,b", "a|b"]
    key_pools: list[tuple[Table, list[Any]]] = [
        (items, [(n // 7, n % 7) for n in range(keys)]),
        (things, [(UUID.draw(r),) for _ in range(keys)]),
        (tags, list(itertools.product(words, words))),
    ]

    def transfer() -> list[Write]:
        amount = r.randrange(1, 1000)
        writes: list[Write] = []
        for n, delta in zip(r.sample(range(50), 2), (-amount, amount)):
            key = (2**53 + n,)
            balance = accounts.rows[key][0]["balance"] if key in accounts.rows else 0
            writes.append((accounts, key, {"id": key[0], "balance": balance + delta}))
        return writes

    def transactions() -> Iterator[list[Write]]:
        for n in itertools.count():
            if n in (100, 200, 300):
                body = f'{n} 注文 "🧾" \\ ' * 20_000
                yield [(documents, (n % 200,), {"id": n % 200, "body": body})]
            writes = transfer()
            for table, pool in key_pools:
                key = r.choice(pool)
                deleted = key in table.rows and r.random() < 0.25
                writes.append((table, key, None if deleted else table.draw(r, key)))
            yield writes

    return [items, things, tags, accounts, documents], transactions()


def commit(version: int, table: Table, key: tuple[Any, ...], row: Row | None) -> str:
    """Applies a write to its table, and returns its record."""
    op = "d" if row is None else "u" if key in table.rows else "c"
    if row is None:
        del table.rows[key]
    else:
        table.rows[key] = (row, version)
    schema, name = table.name.split(".")
    before = dict(zip(table.key, key)) if row is None else None
    source = {"version": "1.0", "ts_ns": version, "txId": str(version), "schema": schema, "table": name}
    return compact({"type": "full", "op": op, "before": before, "after": row, "source": source})


def write(folder: Path, transactions: int) -> None:
    """Gives the folder schema.sql, stream/ and expected/."""
    r = random.Random(1)
    tables, plan = shop(r, keys=transactions // 5)
    arrivals: list[tuple[int, str]] = []
    for number, writes in enumerate(itertools.islice(plan, transactions)):
        for change in writes:
            record = commit(1_790_000_000_000_000_000 + number, *change)
            copies = 2 if r.random() < 0.02 else 1
            arrivals += [(number + r.randrange(200), record) for _ in range(copies)]
    for name in ("stream", "expected"):
        (folder / name).mkdir(parents=True)
    (folder / "stream/shop.jsonl").write_text("".join(f"{record}\n" for _, record in sorted(arrivals)))
    (folder / "schema.sql").write_text("\n".join(table.ddl() for table in tables))
    for table in tables:
        pq.write_table(table.expected(), folder / f"expected/{table.name}.parquet")
