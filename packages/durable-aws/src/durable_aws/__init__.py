"""The client for applications, the SQS dispatcher, the checkpoint client and the S3 blob store.

Importing this package does not import boto3. The first call to AWS does.
"""

from typing import TYPE_CHECKING

from durable_aws._lambda import LambdaClient
from durable_aws._s3 import S3Blobs
from durable_core.extend.hosts import lazily as _lazily

if TYPE_CHECKING:
    from durable_aws._client import Client
    from durable_aws._dispatcher import dispatcher
else:
    __getattr__ = _lazily(globals(), {"_client": "Client", "_dispatcher": "dispatcher"})

__all__ = ["Client", "LambdaClient", "S3Blobs", "dispatcher"]
