"""A seeded sample of `make sweep`, and the types whose conversions differ most."""

import random

import pytest

from tests.sweep.routes import outcomes
from tests.sweep.tiny import model_types

UNUSUAL = ["mixtral", "nomic_bert", "qwen3_vl_moe", "t5", "beit", "bart", "vitpose_backbone"]


def wrong_or_refused(found):
    return {route: outcome for route, outcome in found.items() if outcome[0] != "right"}


@pytest.mark.parametrize("model_type", UNUSUAL)
def test_types_that_are_stored_unlike_they_run_convert_by_every_route(model_type):
    found = outcomes(model_type)
    assert len(found) >= 3
    assert not wrong_or_refused(found)


def test_no_type_of_a_seeded_sample_converts_wrongly():
    found = {model_type: outcomes(model_type) for model_type in random.Random(0).sample(model_types(), 12)}
    verdicts = [verdict for routes in found.values() for verdict, _ in routes.values()]
    assert "wrong" not in verdicts, {name: wrong_or_refused(routes) for name, routes in found.items()}
    assert verdicts.count("right") >= max(15, 0.9 * len(verdicts))
