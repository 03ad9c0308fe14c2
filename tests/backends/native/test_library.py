"""Where there is no usable library, the loader says why. tests/install has the real installs."""

import shutil
import sys

from jattn._backends.native import library

load_anew = library._load.__wrapped__


def test_a_library_built_from_other_sources_is_refused(monkeypatch, tmp_path):
    sources = shutil.copytree(library._SOURCES, tmp_path / "src")
    with (sources / "call.h").open("a") as header:
        header.write("\n")
    monkeypatch.setattr(library, "_SOURCES", sources)
    assert "was built from other sources" in load_anew()


def test_a_damaged_library_is_named(monkeypatch, tmp_path):
    (tmp_path / "cut.so").write_bytes(b"\x7fELF")
    monkeypatch.setenv("JATTN_LIBRARY", str(tmp_path / "cut.so"))
    assert f"{tmp_path / 'cut.so'} does not load" in load_anew()


def test_windows_is_not_sent_to_find_a_compiler(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        reason = load_anew()
    assert "WSL" in reason and "g++" not in reason
