"""The manual's examples run, and its links lead somewhere."""

import re
import tomllib

import pytest
import yaml

from ckptforge import Recipe
from ckptforge.recipe.steps.catalog import STEP_BY_OP
from ckptforge.settings import Settings
from ckptforge_workers import convert
from tests.support.servers import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in examples(page, "yaml")], ids=lambda text: text[:40]
)
def test_recipes_are_valid_and_run_where_their_source_is_here(text, checkout):
    document = yaml.safe_load(text)
    recipe = Recipe.parse({"source": "any", "steps": document} if isinstance(document, list) else text)
    if recipe.source.uri.startswith("examples/"):
        assert convert(recipe).files


def test_the_python_example_runs(checkout):
    (code,) = examples("recipes.md", "python")
    names = {}
    exec(code, names)
    assert (checkout / "demo-output/python/model.safetensors").stat().st_size == names["manifest"].files[0].size
    assert "embed_tokens.weight" in names["state_dict"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_step_setting_and_page_is_listed():
    assert [op for op in STEP_BY_OP if f"`{op}`" not in PAGES["recipes.md"].read_text()] == []
    settings = {name.upper() for name in Settings.model_fields} - {"WORKING_DIRECTORY"}
    assert [name for name in settings if name not in PAGES["deployment.md"].read_text()] == []
    assert [page for page in PAGES if f"docs/{page}" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_the_architecture_page_lists_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    enforced = [layer for contract in contracts if contract.get("exhaustive") for layer in contract["layers"]]
    overview = PAGES["architecture.md"].read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \|", overview, re.MULTILINE)
    assert [row.replace("`", "").replace(", ", " | ") for row in rows] == enforced
