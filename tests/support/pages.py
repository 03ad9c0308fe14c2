"""Runs the Python blocks of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS_PEERS = '# This example needs the extra packages of `pip install ".[peers]"`.'


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page, with_peers):
    """In order and in one namespace. The examples hold their own assertions."""
    namespace = {"__name__": "example"}
    for number, block in enumerate(blocks(page), 1):
        if with_peers or not block.startswith(NEEDS_PEERS):
            exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
