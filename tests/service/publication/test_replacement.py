"""Which training save may take the place of which."""

import json

import pytest

from ckptforge.publication.marker import Marker
from ckptforge_workers import convert, plan
from tests.support.checks import EXAMPLE, contents, refused


def recipe(uri, run="a", step=1, minute=None, if_exists="own_run", **training):
    saved_at = f"2026-01-01T00:{step if minute is None else minute:02}:00Z"
    training = {"run": run, "step": step, "saved_at": saved_at, **training}
    return {"source": EXAMPLE, "output": {"uri": uri, "if_exists": if_exists}, "training": training}


def test_a_run_replaces_its_own_output_and_never_with_an_older_save(place):
    convert(recipe(place.uri, step=2))
    convert(recipe(place.uri, step=3))
    before = place.contents()
    recorded = json.loads(before["ckptforge.json"])["training"]
    assert (recorded["run"], recorded["step"]) == ("a", 3)
    for run in (convert, plan):
        with refused("superseded", "step 3 of the run a"):
            run(recipe(place.uri, step=2))
    assert place.contents() == before


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ({"step": 5}, None),  # the same save again
        ({"step": 2, "minute": 9}, None),  # the run went back, or its best step is published last
        ({"step": 4, "minute": 5}, "superseded"),
        ({"step": 4, "if_exists": "replace"}, "superseded"),
        ({"step": 6, "if_exists": "error"}, "output_exists"),
        ({"run": "b", "step": 6}, "output_exists"),
        ({"run": "b", "step": 6, "if_exists": "replace"}, None),
        ({"run": "b", "step": 6, "minute": 1, "if_exists": "replace"}, "output_exists"),
        ({"run": "b", "step": 6, "resumed_from": {"a": 5}}, None),
        ({"run": "b", "step": 6, "resumed_from": {"a": 4}}, "output_exists"),
    ],
)
def test_what_may_replace_step_5(tmp_path, new, code):
    convert(recipe(tmp_path, step=5))
    before = contents(tmp_path)
    if code:
        with refused(code, "step 5 of the run a"):
            convert(recipe(tmp_path, **new))
        assert contents(tmp_path) == before
    else:
        assert convert(recipe(tmp_path, **new)).training.step == new["step"]


def test_an_output_of_no_run_is_no_runs_own_and_anyone_may_go_back_by_hand(tmp_path):
    by_hand = {"source": EXAMPLE, "output": {"uri": tmp_path, "if_exists": "replace"}}
    convert(recipe(tmp_path))
    assert convert(by_hand).training is None
    with refused("output_exists", "the run a did not write"):
        convert(recipe(tmp_path, step=2))
    with refused("invalid_recipe", "training"):
        convert(recipe(tmp_path) | {"training": None})


def test_a_newer_save_that_is_published_just_before_the_marker_is_taken_stays(tmp_path, monkeypatch):
    show = Marker.show

    def overtaken(*arguments, **options):
        monkeypatch.setattr(Marker, "show", show)
        convert(recipe(tmp_path, step=3))
        return show(*arguments, **options)

    monkeypatch.setattr(Marker, "show", overtaken)
    with refused("superseded"):
        convert(recipe(tmp_path, step=2))
    assert json.loads((tmp_path / "ckptforge.json").read_text())["training"]["step"] == 3
