"""One self-contained HTML document, made of the files in assets/ and a page's data."""

import html
import json
import os
import re
import string
from importlib import resources
from pathlib import Path
from typing import Any

# Each after those that it imports.
_SCRIPTS = """
    format tokens data colors viewport cells axes gestures map expand gallery text readout main
"""
_STYLES = "theme layout gallery map text readout"

# A frame runs its own scripts however a notebook inserts it, and shares no names or styles with
# the notebook. The rules pass on the theme of JupyterLab, VS Code and Colab. A notebook that is
# not trusted drops the frame, which uncovers the paragraph after it.
_FRAME = string.Template("""<div><style>
[data-jp-theme-light="true"] .jattn-page, .vscode-light .jattn-page { color-scheme: light }
[data-jp-theme-light="false"] .jattn-page, .vscode-dark .jattn-page,
[theme="dark"] .jattn-page { color-scheme: dark }
iframe.jattn-page + p { display: none }
</style><iframe class="jattn-page" title="Attention" sandbox="allow-scripts"
style="width: 100%; height: 800px; border: 0" srcdoc="$document"></iframe><p>To see this page of
attention, trust the notebook (in JupyterLab, the command "Trust Notebook"), or run the cell
again.</p></div>""")


class Page:
    """What `plot.explore` returns. It shows itself in a notebook."""

    def __init__(self, data: dict[str, Any]) -> None:
        style = "\n".join(_asset(f"{name}.css") for name in _STYLES.split())
        script = "\n".join(_without_imports(_asset(f"{name}.js")) for name in _SCRIPTS.split())
        # With no "<", no token can end the element that holds the data.
        text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        self._document = string.Template(_asset("page.html")).substitute(
            style=f"<style>{style}</style>",
            data=f'<script id="data" type="application/json">{text}</script>',
            script=f'<script type="module">{script}</script>',
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file, which needs no network or server."""
        Path(path).write_text(self._document, encoding="utf-8")

    def _repr_html_(self) -> str:
        return _FRAME.substitute(document=html.escape(self._document))

    def __repr__(self) -> str:
        size = len(self._document) / 2**20
        return f"<page of {size:.1f} MiB: save(path) it, or show it in a trusted notebook>"


def _asset(name: str) -> str:
    """Without its indentation, as a notebook stores a copy for every page that it shows."""
    text = (resources.files("jattn.plot") / "assets" / name).read_text(encoding="utf-8")
    return re.sub(r"^ +", "", text, flags=re.MULTILINE)


def _without_imports(script: str) -> str:
    """The modules become one script, in which they share their top-level names."""
    return re.sub(r"^import [^;]*;\n", "", script, flags=re.MULTILINE)
