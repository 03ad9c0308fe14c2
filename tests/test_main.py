"""What `python -m jattn` concludes from its workers' rows. tests/slow runs real workers."""

import json

import pytest

from jattn.__main__ import main
from jattn._check import supervisor, worker

AUTO = {"causal": "cudnn", "capped": "tiled"}
USUAL = {"auto": (10, 40), "tiled": (30, 40), "cudnn": (10, None)}  # None for a refusal


@pytest.fixture
def last_line(monkeypatch, capsys):
    """From each backend's milliseconds for the two cases."""

    def run(times, wrong=()):
        times = {name: dict(zip(AUTO, x, strict=True)) for name, x in (USUAL | times).items()}
        refusals = {
            name: {case: None if ms else "it takes no cap" for case, ms in each.items()}
            for name, each in times.items()
            if name != "auto"
        }
        plan = {"machine": {}, "dtype": "", "repeats": 1, "interpreted": False, "timed_shape": ()}
        plan |= {"auto": AUTO, "values": refusals, "speed": refusals}

        def rows(task, backend, cases, *_, **__):
            for case in cases:
                row = {"backend": backend, "case": case, "result": "ok"}
                if task == "values":
                    row |= {"error": 0.0, "in": "dq", "wrong_runs": backend in wrong}
                    row |= {"result": "wrong"} if backend in wrong else {}
                elif task == "speed":
                    row |= {"forward_ms": times[backend][case], "both_ms": 3 * times[backend][case]}
                yield row | plan if task == "describe" else row

        monkeypatch.setattr(supervisor, "rows", rows)
        assert main([]) == bool(wrong)
        return capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("times", "line"),
    [
        ({"mosaic": (9.5, 12)}, 'backend=("mosaic", "auto")'),
        ({"mosaic": (13, 12)}, 'backend=("cudnn", "mosaic", "auto")'),
        ({"mosaic": (9.8, 39)}, "Passed: tiled, cudnn, mosaic."),
        ({"cudnn": (5, None), "tiled": (30, 20)}, "Passed: tiled, cudnn."),
    ],
    ids=["it wins", "it wins where cudnn refuses", "a draw", "auto's own choice is only noise"],
)
def test_it_ends_with_the_backends_that_won(last_line, times, line):
    assert last_line(times) == line


def test_a_backend_that_is_wrong_is_not_advised(last_line):
    assert last_line({"mosaic": (1, 1)}, wrong=["mosaic"]) == "Not passed: mosaic."


@pytest.mark.parametrize(("case", "backend"), [("decoding", "tiled"), ("linear, packed", "auto")])
def test_cases_with_a_cache_or_a_state_can_be_repeated(tmp_path, case, backend):
    row = worker.values(case, backend, str(tmp_path))
    assert row["result"] == "ok", json.dumps(row)


@pytest.mark.parametrize("args", [["--timeout", "nan"], ["--json", "."]])
def test_bad_arguments_are_named_before_any_work(args, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(args)
    assert f"error: {args[0]}" in capsys.readouterr().err
