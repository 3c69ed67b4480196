"""The CPU time of one full checkpoint call through boto3. The environment says where it goes."""

import json
import time

from benchmarks.service import ARN
from durable_aws import LambdaClient

CALLS = 30
STEPS = [
    {"Id": f"{n:064x}", "Type": "STEP", "SubType": "Step", "Name": f"map-item-{n}"}
    for n in range(125)
]
UPDATES = [
    step | {"ParentId": "0" * 64} | action
    for step in STEPS
    for action in ({"Action": "START"}, {"Action": "SUCCEED", "Payload": "12345"})
]

if __name__ == "__main__":
    client = LambdaClient()
    client.checkpoint(ARN, "dG9rZW4=", UPDATES)
    began = time.process_time()
    for _ in range(CALLS):
        assert (
            len(client.checkpoint(ARN, "dG9rZW4=", UPDATES)["NewExecutionState"]["Operations"])
            == 125
        )
    print(json.dumps({"seconds": (time.process_time() - began) / CALLS}))
