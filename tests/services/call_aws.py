"""Makes one signed call and prints its reply as JSON: call_aws.py SERVICE OPERATION PARAMETERS"""

import json
import sys

import botocore.session

if __name__ == "__main__":
    service, operation, parameters = sys.argv[1:]
    client = botocore.session.get_session().create_client(service, region_name="us-east-1")
    print(json.dumps(getattr(client, operation)(**json.loads(parameters)), default=str))
