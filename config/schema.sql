-- An example. The unedited output of `pg_dump -s`, or your migration files joined, can take its place.

CREATE TABLE customers (
    id    integer PRIMARY KEY,
    name  text NOT NULL,
    notes text
);

CREATE TABLE orders (
    id          bigint PRIMARY KEY,
    customer_id integer NOT NULL,
    status      text NOT NULL,
    total       numeric(12, 2),
    placed_at   timestamptz
);
