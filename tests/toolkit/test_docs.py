"""The public names are documented, the docs' links lead somewhere, and the API page's examples run."""

import dataclasses
import json
import re

import pytest
from support.command import ROOT

import megaroll
from megaroll import rl
from megaroll.base.options import EngineOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_public_name_is_in_the_docs():
    quoted = " ".join(code for page in PAGES for code in re.findall(r"`[^`\n]+`", page.read_text()))
    settings = [field.name for kind in (EngineOptions, megaroll.SamplingParams) for field in dataclasses.fields(kind)]
    methods = [name for name in dir(megaroll.VLMEngine) if not name.startswith("_")]
    names = [*dir(megaroll), *rl.__all__, *settings, *methods]
    assert [name for name in names if not re.search(rf"\b{name}\b", quoted)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_api_examples_run(tiny):
    model, names = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL):
        if model in code:
            exec(code.replace(model, str(tiny())), names)
    assert json.loads(json.dumps(names["result"].serialize()))["sample_index"] == 1
    assert names["chunk"].finish_reason and not names["engine"].scheduler.requests
