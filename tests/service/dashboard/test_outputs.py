"""A model after its job: replaced, deleted or shared."""

import io
import tarfile

from playwright.sync_api import expect

from tests.service.dashboard.visitor import on_both_screens
from tests.support.checks import contents
from tests.support.service import fetch

pytestmark = on_both_screens


def offers_no_model(user):
    expect(user.card("Files that it wrote")).to_contain_text("model.safetensors")
    expect(user.page.locator(".checksum, .snippet").or_(user.control("Share"))).to_have_count(0)


def test_a_replaced_output_says_so_and_its_successor_can_be_deleted_and_made_again(service, tiny, folder, user):
    recipe = {"source": tiny, "output": {"uri": str(folder / "model"), "if_exists": "replace"}}
    first, second = service.run(recipe), service.run(recipe)
    user.go(f"jobs/{first['id']}")
    user.sees("Output replaced")
    offers_no_model(user)
    expect(user.control("Run again")).to_have_count(0)

    user.press("Open its successor")
    user.press("Delete")
    assert user.job_id == second["id"]
    user.press("Close")
    assert (folder / "model/model.safetensors").exists()
    user.press("Delete")
    user.press("Delete the output")
    user.sees("Output deleted")
    offers_no_model(user)
    assert not (folder / "model").exists()

    user.press("Run again")
    user.have_run("Run and replace")
    expect(user.card("Load the result")).to_be_visible()
    assert (folder / "model/model.safetensors").exists()


def test_a_retry_asks_before_it_replaces_a_later_model(service, tiny, folder, user):
    recipe = {"source": tiny, "output": {"uri": str(folder / "model"), "if_exists": "replace"}}
    canceled = service.submit(recipe)
    service.cancel_the_rest()
    later = service.run(recipe)
    user.go(f"jobs/{canceled}").press("Retry")
    expect(user.page.get_by_role("dialog")).to_contain_text(f"{folder}/model")
    user.page.keyboard.press("Enter")
    expect(user.page.get_by_role("dialog")).to_have_count(0)
    assert service.get("/v1/jobs", limit=1)["data"][0]["id"] == later["id"]


def test_a_link_gives_the_whole_model_and_a_changed_one_is_not_deleted(service, tiny, folder, user):
    job = service.run({"source": tiny, "output": str(folder / "model")})
    user.refusals = [409]
    user.go(f"jobs/{job['id']}")
    user.press("Share")
    user.field("Expires after").select_option("7 days")
    with user.page.expect_request("**/share") as sent:
        user.press("Make a link")
    assert sent.value.post_data_json == {"expires_in": 7 * 86_400}
    with tarfile.open(fileobj=io.BytesIO(fetch(user.copy("the link")).content)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == contents(folder)
    user.press("Close")

    user.press("Delete")
    (folder / "model/model.safetensors").write_bytes(b"saved over")
    user.press("Delete the output")
    expect(user.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("output_changed")
    user.press("Close")
    user.catch_up()
    user.sees("Output changed")
    assert (folder / "model/model.safetensors").read_bytes() == b"saved over"
