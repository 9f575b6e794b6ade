"""One test's own corner of the test bucket."""

from pathlib import Path
from uuid import uuid4

from tests.support.servers import BUCKET


class Prefix:
    def __init__(self, client):
        self.client = client
        self.key = uuid4().hex
        self.uri = f"s3://{BUCKET}/{self.key}"

    def put(self, name, data):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.key}/{name}", Body=data)
        return f"{self.uri}/{name}"

    def get(self, name):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.key}/{name}")["Body"].read()

    def upload(self, folder, name):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.client.upload_file(str(path), BUCKET, f"{self.key}/{name}/{path.relative_to(folder)}")
        return f"{self.uri}/{name}"

    def names(self, name):
        return sorted(self.versions(name))

    def versions(self, name):
        prefix = f"{self.key}/{name}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        tags = {item["Key"].removeprefix(prefix): item["ETag"] for page in pages for item in page.get("Contents", [])}
        return {key: tag for key, tag in tags.items() if key and not key.endswith("/")}

    def download(self, name, folder):
        for file in self.names(name):
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(BUCKET, f"{self.key}/{name}/{file}", str(Path(folder, file)))
        return Path(folder)

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{self.key}/").get("Uploads", [])
