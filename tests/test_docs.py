"""Runs the `python` and `sh` samples of each page. `console` samples serve or install, as other tests do."""

import re
import tomllib
from dataclasses import fields

import pytest

import skerry
from classifier_support import SENTIMENT
from doc_samples import run_samples, samples
from skerry.requests import ExplainRequest, PredictRequest
from skerry.serving.config import ServerConfig
from support import ROOT, SMOL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * ("gpt2-large" in str(samples(page))))
        for page in PAGES
        if samples(page)
    ],
)
def test_samples_run(page, server, model, smol, sentiment, tmp_path, monkeypatch, capsys):
    def load(name, original_load=skerry.load, **settings):
        """Reuse the session's model fixtures instead of loading them again."""
        loaded = {"gpt2": model, SMOL: smol, SENTIMENT: sentiment}
        return loaded[name] if name in loaded and not settings else original_load(name, **settings)

    monkeypatch.setattr(skerry, "load", load)
    monkeypatch.chdir(tmp_path)
    run_samples(page, server.address)
    printed = capsys.readouterr().out
    assert printed
    for expected_output in re.findall(r"^```text\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert expected_output in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("declaration", "page"), [(ExplainRequest, "api"), (PredictRequest, "api"), (ServerConfig, "deployment")]
)
def test_every_option_is_documented(declaration, page):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [field.name for field in fields(declaration) if f"`{field.name}`" not in text] == []


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
