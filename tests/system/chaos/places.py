"""Where the jobs of a chaos run write, and what must be true there: at any instant, and at the end."""

import hashlib
import json
import re

from botocore.exceptions import ClientError

INDEX, MANIFEST = "model.safetensors.index.json", "ckptforge.json"


def untagged(name):
    return re.sub(r"-[0-9a-f]{8}(?=-\d{5}-of-)", "", name)


def shard_hashes(files):
    return {untagged(file["name"]): file["sha256"] for file in files if file["name"].endswith(".safetensors")}


class Place:
    def __init__(self, store):
        self.store, self.uri, self.jobs = store, store.uri, []

    def assert_loadable(self, models):
        """If an index is there before and after a listing, that listing is of one whole model."""
        index = self._read(INDEX)
        if index is None:
            return
        shards = {name: self._read(name) for name in set(json.loads(index)["weight_map"].values())}
        if self._read(INDEX) == index:
            assert None not in shards.values(), f"{self.uri} has an index without its shards"
            found = {untagged(name): hashlib.sha256(data).hexdigest() for name, data in shards.items()}
            assert found in models, f"{self.uri} holds a mixture"

    def assert_settled(self, last, model):
        """`last` is the job that succeeded here last, if any did."""
        files = self.store.contents()
        assert (uploads := self.store.open_uploads()) == [], (self.uri, self.jobs, uploads)
        if last is None:
            assert list(files) == [], self.uri
            return
        manifest = json.loads(files.pop(MANIFEST))
        for errand in [name for name in files if name.endswith(".errand")]:
            # It stays only for an earlier output's shards whose deletes got no answer.
            removes = json.loads(files.pop(errand))["removes"]
            assert removes, (self.uri, errand)
            assert not files.keys() & removes, (self.uri, errand)
        assert manifest == last["result"], self.uri
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        assert hashes == {file["name"]: file["sha256"] for file in manifest["files"]}, (self.uri, sorted(hashes))
        assert shard_hashes(manifest["files"]) == model, self.uri

    def _read(self, name):
        try:
            return self.store.get(name)
        except (FileNotFoundError, ClientError):
            return None
