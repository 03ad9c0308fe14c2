"""Shows that several runs of pytest, taken together, left no test out.

`pytest --record FILE` notes the tests that it found, and those that it ran. Then
`python -m tests.support.completeness FILE...` fails on any test file or case that none ran.
"""

import sys
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, metavar="FILE", help="note which tests ran in FILE")


def pytest_configure(config):
    if path := config.getoption("--record"):
        config.pluginmanager.register(Recorder(path.absolute()))


class Recorder:
    def __init__(self, path):
        self.path = path

    def pytest_itemcollected(self, item):
        self.note("excused" if item.get_closest_marker("needs_gpu") else "found", item.nodeid)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and not report.skipped:
            self.note("ran", report.nodeid)

    def note(self, kind, test):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{kind} {test}\n")


def main(records):
    tests = {"found": set(), "excused": set(), "ran": set()}
    for record in records:
        for line in Path(record).read_text(encoding="utf-8").splitlines():
            kind, _, test = line.partition(" ")
            tests[kind].add(test)
    files = {path.as_posix() for path in Path("tests").rglob("test_*.py")}
    unopened = files - {test.partition("::")[0] for test in tests["found"] | tests["excused"]}
    left_out = sorted(unopened | tests["found"] - tests["ran"])
    for test in left_out:
        print(f"NEVER RAN {test}")
    print(f"{len(tests['ran'])} tests ran, and {len(tests['excused'] - tests['ran'])} need a GPU.")
    if left_out:
        sys.exit("Give those above a stage in .ci/run where they run whole, and are not skipped.")


if __name__ == "__main__":
    main(sys.argv[1:])
