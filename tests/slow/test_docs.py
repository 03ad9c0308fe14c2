import doctest
import importlib
import pkgutil
import re

import jax
import pytest

import jattn
from tests.support import pages
from tests.support.flax_nnx import nnx

WITH_EXAMPLES = [
    pytest.param(page, marks=[pytest.mark.nnx] if "nnx" in code else [])
    for page in pages.PAGES
    if (code := "".join(pages.blocks(page)))
]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.usefixtures("promotion")  # as a reader runs them
def test_examples_in_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page, with_peers=False)


@pytest.mark.nnx
def test_examples_in_docstrings():
    names = {"jax": jax, "jnp": jax.numpy, "jattn": jattn, "nnx": nnx}
    modules = [each.name for each in pkgutil.walk_packages(jattn.__path__, "jattn.")]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs=names)
        for name in modules
        if not name.endswith("libjattn")
    ]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!http|#)([^)#\s]+)[^)]*\)",
        re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL),
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name",
    ["", "masks", "scores", "rope", "positions", "nnx", "compat", "convert", "plot", "parallel"],
)
@pytest.mark.nnx
def test_every_public_name_is_in_the_api_page(name):
    page = (pages.ROOT / "docs" / "api.md").read_text()
    module = getattr(jattn, name) if name else jattn
    assert [each for each in module.__all__ if not re.search(rf"[`.]{each}\b", page)] == []
