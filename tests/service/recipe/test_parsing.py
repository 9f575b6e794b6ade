import json

import pytest
import torch
import yaml

from ckptforge import Recipe, limits
from ckptforge.recipe.patterns import Pattern
from ckptforge.storage import locations
from tests.support.checks import refused

DOCUMENT = {
    "source": {"uri": "/data/café run", "checkpoint": 500},
    "steps": [{"op": "interpolate_positions", "length": 2048}],
    "output": {"uri": "s3://models/out", "dtype": "bfloat16"},
}


def output(**fields):
    return Recipe.parse({"source": "a", "output": fields}).output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [json.dumps(DOCUMENT, indent="\t", ensure_ascii=False), yaml.safe_dump(DOCUMENT, allow_unicode=True)],
    ids=["json", "yaml"],
)
def test_any_encoding_and_line_ending(text, encoding):
    assert Recipe.parse(text.replace("\n", "\r\n").encode(encoding)) == Recipe.parse(DOCUMENT)


@pytest.mark.parametrize("spelling", ["BF16", "bf16", " bfloat16 ", "torch.bfloat16", torch.bfloat16])
def test_dtype_spellings(spelling):
    assert output(dtype=spelling).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("spelling", "size"),
    [
        ("5GB", 5 * 10**9),
        ("5 GiB", 5 * 2**30),
        ("1.5gb", 15 * 10**8),
        ("500M", 5 * 10**8),
        ("99", 99),
        (2e9, 2 * 10**9),
    ],
)
def test_size_spellings(spelling, size):
    assert output(max_shard_size=spelling).max_shard_size == size


def test_numbers_typed_as_text():
    source, step = {"uri": "/data/café run", "checkpoint": "500"}, {"op": "interpolate_positions", "length": "2048"}
    assert Recipe.parse({**DOCUMENT, "version": "1", "source": source, "steps": [step]}) == Recipe.parse(DOCUMENT)


def test_yaml_does_not_reinterpret_what_was_typed():
    source = Recipe.parse("source: {uri: a, checkpoint: 0500, tag: 2024-01-31, key: 12:30}").source
    assert (source.checkpoint, source.tag, source.key) == (500, "2024-01-31", "12:30")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("[]", "Expected a mapping"),
        ("output: b", "source: This is required"),
        ("source: a\nsource: b", "'source' is given twice"),
        ('{"source": "a", "source": "b"}', "'source' is given twice"),
        ("source: a\noutput: {dtyp: bf16}", "output.dtyp: Unknown key. Did you mean 'dtype'?"),
        ("source: {uri: a, base: {uri: b, tags: c}}", "source.base.tags: Unknown key. Did you mean 'tag'?"),
        ("source: a\nsteps: [{op: merge_lorra}]", "steps[0]: Unknown op 'merge_lorra'. Did you mean 'merge_lora'?"),
        ("source: a\nsteps: [{match: x}]", "needs an `op`"),
        ("source: a\nsteps: [{op: keep, match: '('}]", "not a valid regular expression"),
        ("source: a\noutput: {dtype: int4}", "output.dtype: Input should be 'float32', 'bfloat16' or 'float16'"),
        ("source: a\noutput: {max_shard_size: '5,000'}", "write it like 5GB"),
        ("source: a\noutput: {max_shard_size: yes}", "not true or false"),
        ("source: {uri: a, tag: 1.10}", "source.tag: Expected text. Put the value in quotes"),
        ("source: a\noutput: hf://org/model/folder", "hf://owner/name@branch"),
        ("source: a\noutput: hf://org/model@refs/pr/1", "goes to a branch"),
        ("source:\n\turi: a", "spaces, not tabs"),
        ("version:\u00a01\nsource: a", "no-break"),
        ("```yaml\nsource: a\n```", "Markdown fence"),
        ('// why\n{\n "source": "a"\n}', "no comments"),
        ("source: !!python/object/apply:os.getcwd []", "Not valid JSON or YAML at line 1"),
        ("source: café".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(text, words):
    with refused("invalid_recipe", words):
        Recipe.parse(text)


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("/data//run/./", "/data/run"),
        ("file://localhost/data/my%20run", "/data/my run"),
        ("S3://bucket/a b/", "s3://bucket/a b"),
        ("hf://org/model@refs/pr/3/unet/", "hf://org/model@refs%2Fpr%2F3/unet"),
    ],
)
def test_a_location_has_one_spelling(typed, normal):
    assert locations.normalize(typed) == locations.normalize(normal) == normal


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("s3:/bucket/key", "two slashes"),
        (" s3://bucket/key", "no space"),
        ("s3://bucket/a/../b", "'..'"),
        ("s3://id:hunter2@bucket/key", "Credentials belong in the environment"),
        ("gs://id:hunter2@bucket/key", "gs:// is not supported"),
        ("https://huggingface.co/org/model", "hf://owner/name"),
        ("hf://gpt2", "hf://owner/name"),
        ("file://data/run", "absolute path"),
        ("run\n", "control character"),
    ],
)
def test_a_bad_location(typed, words):
    with refused("invalid_recipe", words) as caught:
        Recipe.parse({"source": typed})
    assert "hunter2" not in caught.value.message


def _step(**fields):
    return {"source": "a", "steps": [fields]}


ALIASES = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(20))
MERGES = f"keys: &keys {dict.fromkeys(range(1000), 1)}\ncopies: [{'{<<: *keys}, ' * 1000}]"
PAST_A_LIMIT = {
    "size": "source: a\n#" + "x" * limits.RECIPE_BYTES,
    "size of a mapping": _step(op="set_config", values={"a": "x" * limits.RECIPE_BYTES}),
    "steps": {"source": "a", "steps": [{"op": "keep", "match": "a"}] * (limits.STEPS + 1)},
    "nesting": "[" * 70 + "]" * 70,
    "deep json": "[" * 100_000,
    "deep yaml": "- " * 2000,
    "aliases": "k0: &k0 a\n" + ALIASES,
    "merges": MERGES,
    "ring": "source: &ring [*ring]",
    "pattern length": _step(op="keep", match="a" * (limits.PATTERN_LENGTH + 1)),
    "repeats": _step(op="keep", match="((a{1000}){1000}){1000}"),
    "spaced repeats": _step(op="keep", match="(?x)a{ 1 000 000 000 }"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name):
    with refused("limit_exceeded"):
        Recipe.parse(PAST_A_LIMIT[name])


def test_deep_yaml_is_refused_before_the_rest_is_read():
    with refused("limit_exceeded", "depth of nesting"):
        Recipe.parse("a: " + "[" * 100 + "]" * 100 + "\n" + "b: c\n" * 500 + "\t: not YAML")


def test_a_pattern_that_backtracks_without_end(monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    with refused("limit_exceeded", "nested repeats"):
        Pattern("^(a|aa)+$").search("a" * 200 + "b")
