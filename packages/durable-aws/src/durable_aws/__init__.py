"""The Lambda checkpoint client and the S3 blob store. boto3 loads at the first call."""

from durable_aws._lambda import LambdaClient
from durable_aws._s3 import S3Blobs

__all__ = ["LambdaClient", "S3Blobs"]
