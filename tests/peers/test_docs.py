import pytest

from tests.support import pages

PAGES = [page for page in pages.PAGES if pages.NEEDS_PEERS in "".join(pages.blocks(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_that_need_pytorch_or_a_download(page, tmp_path, monkeypatch, promotion):
    monkeypatch.chdir(tmp_path)
    pages.run(page, with_peers=True)
