"""Create the bucket of CKPTFORGE_OUTPUT_ROOT, unless it is there."""

from contextlib import suppress

from ckptforge.settings import Settings
from ckptforge.storage.s3_client import make_client, split

client = make_client()
bucket, _ = split(Settings.from_environment().outputs)
with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
    client.create_bucket(Bucket=bucket)

# A new store takes buckets a moment before it takes their objects. The client retries until it does.
client.put_object(Bucket=bucket, Key=".ready", Body=b"ready")
client.delete_object(Bucket=bucket, Key=".ready")
