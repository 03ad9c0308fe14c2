"""The helpers that choose which tests run, and the check that none is left out."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import completeness
from tests.support.pairs import every_pair

SUITE = """
import os, pytest

@pytest.mark.parametrize("n", range(60))
def test_many(n): pass

def test_picky():
    if not os.environ.get("SUITED"):
        pytest.skip()

@pytest.mark.needs_gpu
def test_on_a_gpu(): pytest.skip()
"""


def test_every_possible_pair_is_in_some_case():
    options = {"a": range(4), "b": "xyz", "c": [False, True], "d": [None, [], [1]], "e": "pq"}

    def possible(a, c, **_):
        return not (a == 3 and c)

    def pairs(cases):
        return {str(pair) for case in cases for pair in itertools.combinations(case.items(), 2)}

    product = [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]
    cases = every_pair(possible, **options)
    assert pairs(cases) == pairs(case for case in product if possible(**case))
    assert len(cases) < len(product) / 8


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs pytest on a small suite in a repository of its own, and gives its output."""
    monkeypatch.chdir(tmp_path)
    Path("tests").mkdir()
    Path("tests/test_a.py").write_text(SUITE)
    Path("pytest.ini").write_text("[pytest]\nmarkers = needs_gpu")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("JATTN_", "PYTEST_"))}
    inherited["PYTHONPATH"] = str(Path(__file__).with_name("support"))
    inherited["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "pytest", "-psampling", "-pcompleteness", "-pxdist", "-rp"]
        return subprocess.check_output([*command, *arguments], env=inherited | variables, text=True)

    return run


def test_a_sample_changes_with_the_commit_and_its_seed_repeats_it(run):
    def passed(output):
        return set(re.findall("^PASSED (.*)", output, re.MULTILINE))

    def after_a_commit():
        author = "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=no"
        subprocess.run(["git", *author, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
        return run("--one-in", "3")

    subprocess.run(["git", "init", "-q"], check=True)
    first, second = after_a_commit(), after_a_commit()
    assert 0 < len(passed(first)) < 60 and passed(first) != passed(second)
    seed = re.search(r"JATTN_SEED=(\w+)", first)[1]
    assert passed(run("--one-in", "3", "-n", "2", JATTN_SEED=seed)) == passed(first)


def test_a_file_or_case_that_no_run_reached_is_named(run, capsys):
    Path("tests/test_b.py").write_text("def test_forgotten(): pass")
    run("tests/test_a.py", "-k", "not 17", "--record", "first", "-n", "1")
    with pytest.raises(SystemExit, match="a stage"):
        completeness.main(["first"])
    assert re.findall("NEVER RAN tests/(.*)", capsys.readouterr().out) == [
        "test_a.py::test_many[17]",
        "test_a.py::test_picky",
        "test_b.py",
    ]
    run("-k", "17 or picky or forgotten", "--record", "second", SUITED="1")
    completeness.main(["first", "second"])
    assert capsys.readouterr().out == "62 tests ran, and 1 need a GPU.\n"
