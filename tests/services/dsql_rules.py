"""Refuses the SQL that DSQL refuses, in front of a local PostgreSQL: dsql_rules.py PORT POSTGRES_PORT

The rules are ministack's. There is no TLS, and every user acts as `postgres`.
"""

import asyncio
import sys

from ministack.core import pgproxy


async def main(port: int, postgres_port: int) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await pgproxy._handle_client("tests", "127.0.0.1", postgres_port, reader, writer)

    # ministack's own `start_proxy` would listen on every interface.
    server = await asyncio.start_server(relay, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2])))
