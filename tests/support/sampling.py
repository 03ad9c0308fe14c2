"""`pytest --one-in N` runs a sample of the tests. Each commit draws another."""

import os
import random
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, metavar="N", help="run one test in N, by JATTN_SEED")


def pytest_configure(config):
    if config.getoption("--one-in") and not os.environ.get("JATTN_SEED"):
        command = ["git", "rev-parse", "--short=7", "HEAD"]
        commit = subprocess.check_output(command, cwd=config.rootpath, text=True)
        os.environ["JATTN_SEED"] = commit.strip()  # xdist's workers inherit it


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    if not (one_in := config.getoption("--one-in")):
        return
    # Drawn by name, so that a single file can be rerun with the same sample.
    seed = os.environ["JATTN_SEED"]
    lots = {item: random.Random(f"{seed} {item.nodeid}").random() for item in items}
    limit = max(1 / one_in, min(lots.values(), default=0))  # pytest fails an empty run
    config.hook.pytest_deselected(items=[item for item in items if lots[item] > limit])
    items[:] = [item for item in items if lots[item] <= limit]


def pytest_terminal_summary(terminalreporter, config):
    if one_in := config.getoption("--one-in"):
        terminalreporter.line(f"A sample: JATTN_SEED={os.environ['JATTN_SEED']} --one-in {one_in}")
