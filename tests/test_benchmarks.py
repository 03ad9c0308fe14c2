import json

import jax.numpy as jnp
import pytest

from benchmarks.__main__ import main
from benchmarks.timing import compiled, race


def test_a_small_run_gives_a_table_and_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    main(["decode", "--small", "--rounds", "1", "--without", "pytorch", "--json", str(path)])
    results = json.loads(path.read_text())["suites"]["decode"]
    assert [each["name"] for each in results] == ["jattn auto", "jax.nn"]
    assert all(each["ms"] > 0 and each["compile_s"] > 0 for each in results)
    assert "jax.nn" in capsys.readouterr().out


def test_results_that_disagree_are_not_timed():
    contenders = [compiled(f.__name__, f, jnp.ones(3)) for f in (jnp.sin, jnp.cos)]
    with pytest.raises(RuntimeError, match="cos and sin disagree"):
        race("case", "forward", contenders, rounds=1)


def test_a_contender_with_a_task_of_its_own_is_checked_against_its_own_reference():
    def contenders(reference):
        cosine = compiled("cos", jnp.cos, jnp.ones(3), expected=lambda: [reference(jnp.ones(3))])
        return [compiled("sin", jnp.sin, jnp.ones(3)), cosine]

    assert race("case", "forward", contenders(jnp.cos), rounds=1)[1].ratio > 0
    with pytest.raises(RuntimeError, match="cos and its reference disagree"):
        race("case", "forward", contenders(jnp.sin), rounds=1)
