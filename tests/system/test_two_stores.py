"""A team's service between two real S3 servers, with a real worker that is given no keys."""

from safetensors.torch import load

from ckptforge import Client
from ckptforge.api.keys_file import add_key
from ckptforge.storage.roots import NamedKey
from tests.support.buckets import Prefix
from tests.support.checks import assert_identical, refused
from tests.support.servers import BUCKET, DUMMY_AWS, SeaweedFS
from tests.support.service import Service, fetch
from tests.support.teams import save_run, weights_at

STEPS = [5, 20, 100]


def profile(name, server):
    keys = "".join(f"{key.lower()}={DUMMY_AWS[key]}\n" for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    return f"[profile {name}]\nendpoint_url={server.url}\nregion=us-east-1\n{keys}"


def test_a_batch_moves_a_run_between_stores_and_another_key_reaches_none_of_it(tmp_path, seaweedfs):
    first = Prefix(seaweedfs.client)
    run = first.upload(save_run(tmp_path / "run", STEPS), "run")
    environment = {"AWS_CONFIG_FILE": str(tmp_path / "aws"), "CKPTFORGE_S3_PROFILES": f"{BUCKET}=one,models=two"}
    with SeaweedFS() as second, Service(tmp_path, environment) as service:
        (tmp_path / "aws").write_text(profile("one", seaweedfs) + profile("two", second))
        second.client.create_bucket(Bucket="models")
        own = first.upload(tmp_path / "run/checkpoint-5", "bob")
        alice = add_key(tmp_path / "keys.yaml", NamedKey("alice", [run], ["s3://models/alice"]))
        bob = add_key(tmp_path / "keys.yaml", NamedKey("bob", [own], ["s3://models/bob"]))
        service.spawn("worker", "--device", "cpu")
        service.environment["CKPTFORGE_KEYS_FILE"] = str(tmp_path / "keys.yaml")
        service.http.headers["Authorization"] = f"Bearer {bob}"
        service.start_api()

        with Client(service.url, alice) as client:
            recipe = {"source": {"uri": run, "checkpoint": "all"}, "output": "s3://models/alice/{step}"}
            batch = client.submit_batch(recipe).wait(120)
            (downloaded,) = batch.jobs[0].download(tmp_path / "copy", ["model.safetensors"])
        assert [(job.owner, job.step) for job in batch.jobs] == [("alice", step) for step in STEPS]
        assert_identical(load(downloaded.read_bytes()), weights_at(5))
        for step in STEPS:
            stored = second.client.get_object(Bucket="models", Key=f"alice/{step}/model.safetensors")
            assert_identical(load(stored["Body"].read()), weights_at(step))
        assert "models" not in [bucket["Name"] for bucket in seaweedfs.client.list_buckets()["Buckets"]]

        job = f"/v1/jobs/{batch.jobs[0].id}"
        for path in (
            f"/v1/batches/{batch.id}",
            job,
            f"{job}/files/model.safetensors",
            f"{job}/links/model.safetensors",
        ):
            assert service.http.get(path).status_code == 404
        assert [service.http.post(f"{job}/share").status_code, service.http.get("/metrics").status_code] == [404, 403]
        assert service.get("/v1/jobs")["data"] == []
        with Client(service.url, bob) as client:
            for place in (f"{run}/checkpoint-5", "s3://models/alice/5"):
                for recipe in ({"source": place}, {"source": own, "steps": [{"op": "average", "others": [place]}]}):
                    with refused("access_denied", "the key bob"):
                        client.submit(recipe)
            mine = client.submit({"source": own, "output": "s3://models/bob/5"}).wait(120)
        link = service.get(f"/v1/jobs/{mine.id}/links/model.safetensors")["url"]
        assert fetch(service.url + link).status_code == 307
        assert fetch(service.url + link.replace(mine.id, batch.jobs[0].id)).status_code == 401
