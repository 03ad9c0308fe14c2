"""Turns users' labels into plain text that an installed font can draw."""

import dataclasses
import functools
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from jattn.plot._inputs import as_labels

_LONGEST_LABEL = 24
_JOINERS = "\u200c\u200d"  # invisible, but they shape their neighbours
_CJK = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HANGUL",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
    "BOPOMOFO",
)


@dataclasses.dataclass(frozen=True)
class Text:
    """A figure's labels and title, and the matplotlib options that draw them as they are."""

    queries: list[str] | None
    keys: list[str] | None
    title: str | None
    style: dict[str, Any]


def prepare(
    queries: Iterable[object] | None,
    keys: Iterable[object] | None,
    title: str | None,
    shape: tuple[int, ...],
) -> Text:
    """Checks the labels against `shape` [..., q_len, k_len] and finds fonts for them."""
    rows, columns = _labels(queries, shape[-2], "queries"), _labels(keys, shape[-1], "keys")
    title = None if title is None else _visible(str(title))
    families, missing = _find_fonts(set("".join([*(rows or []), *(columns or []), title or ""])))
    if missing:
        fonts = " and ".join(sorted({_font_to_install(character) for character in missing}))
        warnings.warn(
            f"No installed font has {''.join(sorted(missing)[:8])!r}, so the plot shows escapes "
            f"such as {_escape(min(missing))}. Install {fonts}.",
            stacklevel=3,
        )
    escapes = {ord(character): _escape(character) for character in missing}

    def finish(labels: list[str] | None) -> list[str] | None:
        return labels and [_shorten(label.translate(escapes)) for label in labels]

    style = {"fontfamily": families, "parse_math": False, "usetex": False}
    return Text(finish(rows), finish(columns), title and title.translate(escapes), style)


def _labels(labels: Iterable[object] | None, length: int, name: str) -> list[str] | None:
    texts = as_labels(labels, length, name)
    return texts and [_visible(text) for text in texts]


def _visible(text: str) -> str:
    if not text.strip(" "):
        return "\N{OPEN BOX}" * len(text)
    return "".join(c if c.isprintable() or c in _JOINERS else _escape(c) for c in text)


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _shorten(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"


def _find_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """The user's font family, then others that fill its gaps; and what none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    default = font_manager.findfont(font_manager.FontProperties())
    missing = _lacking(default, characters - set(_JOINERS))
    if missing:
        _register_new_fonts()
        for font in sorted(font_manager.fontManager.ttflist, key=_preference):
            if _is_candidate(font) and (rest := _lacking(font.fname, missing)) != missing:
                families.append(font.name)
                missing = rest
            if not missing:
                break
    return families, missing


def _is_candidate(font: font_manager.FontEntry) -> bool:
    # Matplotlib's Last Resort font has a placeholder for every character. Of a collection, only
    # the first face can be checked in every supported matplotlib.
    is_first_face = not getattr(font, "index", 0)
    is_regular = font.style == "normal" and font.weight in (400, "normal", "regular")
    return is_first_face and is_regular and not font.name.startswith("Last Resort")


def _preference(font: font_manager.FontEntry) -> tuple[bool, bool, str]:
    return "Sans" not in font.name, "Mono" in font.name, font.name


def _lacking(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # removed or damaged since matplotlib listed it
        return characters
    return {character for character in characters if not font.get_char_index(ord(character))}


def _register_new_fonts() -> None:
    """Matplotlib lists the system's fonts once, and never notices one installed later."""
    known = {font.fname for font in font_manager.fontManager.ttflist}
    for path in sorted(set(font_manager.findSystemFonts()) - known):
        _try_to_register(path)


@functools.cache
def _try_to_register(path: str) -> None:
    try:
        font_manager.fontManager.addfont(path)
    except (OSError, RuntimeError):  # such as a bitmap font, which matplotlib cannot scale
        return


def _font_to_install(character: str) -> str:
    name = unicodedata.name(character, "")
    if name.startswith(_CJK) or "\u3000" <= character <= "\u30ff":
        return "Noto Sans CJK (fonts-noto-cjk on Debian and Ubuntu)"
    if unicodedata.category(character)[0] in "LM" and name:
        return f"Noto Sans {name.split()[0].title()} (fonts-noto-core on Debian and Ubuntu)"
    return "Symbola (fonts-symbola on Debian and Ubuntu)"
