import jax
import pytest


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--distributed", ((), {"initialization_timeout": 360})),
        (
            "--coordinator 127.0.0.1:9 --num-processes 3 --process-id 2",
            (
                ("127.0.0.1:9", 3, 2),
                {
                    "coordinator_bind_address": "127.0.0.1:9",
                    "cluster_detection_method": "deactivate",
                    "initialization_timeout": 360,
                },
            ),
        ),
        ("--resume", None),
    ],
)
def test_a_cluster_is_joined_only_as_asked(refusal, monkeypatch, arguments, expected):
    calls = []

    def initialize(*args, **kwargs):
        calls.append((args, kwargs))
        raise ValueError("no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    line = refusal(*arguments.split())
    assert calls == ([expected] if expected else [])
    assert ("Could not join" in line) == bool(expected)
