"""ministack with IAM enforced, and with the rules of AWS that it lacks. Run it with AUTH=true.

- A call about a Kinesis consumer is judged by the consumer's ARN, and GetStream by the stream's.
- A table bucket's files are guarded by `s3tables:` actions, and cannot be listed or deleted.
- A call about a table in a table bucket has the condition key `s3tables:tableName`.
- Glue's catalog expires snapshots and drops tables: a permitted call goes to the catalog at TEST_JAVA.
- Neither catalog vends credentials, which in ministack would be the root's.
"""

import json
import os
from http.client import HTTPConnection
from typing import Any

from ministack import app
from ministack.core import iam_actions, iam_evaluator
from ministack.services import glue, s3tables

TABLE_DATA_ACTIONS = {"s3:GetObject": "s3tables:GetTableData", "s3:PutObject": "s3tables:PutTableData"}
plain_resource = iam_actions.extract_resource_arn
plain_enforce = iam_evaluator.enforce
plain_reply = s3tables.json_response


def resource(service: str, method: str, path: str, headers: dict[str, str], body: bytes, *rest: Any) -> Any:
    _, region, account = rest
    if service == "dsql" and path.startswith("/stream/") and path.count("/") == 3:
        cluster, stream = path.split("/")[2:4]
        return f"arn:aws:dsql:{region}:{account}:cluster/{cluster}/stream/{stream}"
    if service == "kinesis" and not headers.get("x-amz-target", "").endswith(".RegisterStreamConsumer"):
        request = json.loads(body or "{}")
        if "ConsumerARN" in request:
            return request["ConsumerARN"]
        if "ConsumerName" in request:
            return f"{request['StreamARN']}/consumer/{request['ConsumerName']}"
    return plain_resource(service, method, path, headers, body, *rest)


def enforce(key: str, action: str, service: str, region: str, resource_arn: str = "*", **more: Any) -> Any:
    location = resource_arn.replace("arn:aws:s3:::", "s3://")
    for table in s3tables._tables.values():
        if resource_arn == table["tableARN"]:
            more["service_context"] = {"s3tables:tableName": table["name"]}
        elif action in TABLE_DATA_ACTIONS and location.startswith(table["warehouseLocation"] + "/"):
            return plain_enforce(key, TABLE_DATA_ACTIONS[action], service, region, table["tableARN"])
    return plain_enforce(key, action, service, region, resource_arn, **more)


def without_credentials(reply: dict[str, Any], *rest: Any, **more: Any) -> Any:
    for section in ("config", "defaults", "overrides"):
        reply.get(section, {}).pop("s3.access-key-id", None)
    return plain_reply(reply, *rest, **more)


def glue_catalog(method: str, path: str, query: Any, body: bytes) -> Any:
    if "/catalogs/" not in path:
        return plain_reply({"defaults": {}, "overrides": {}})
    connection = HTTPConnection(os.environ["TEST_JAVA"].removeprefix("http://"))
    connection.request(method, path.replace("/catalogs/", "/"), body)
    reply = connection.getresponse()
    return reply.status, {"Content-Type": "application/json"}, reply.read()


if __name__ == "__main__":
    iam_actions.extract_resource_arn = resource
    iam_evaluator.enforce = enforce
    glue._handle_iceberg_rest = glue_catalog
    s3tables.json_response = without_credentials
    app.main()
