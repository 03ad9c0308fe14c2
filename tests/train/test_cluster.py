import errno
import os
import socket

import jax
import pytest


def joining(address, count, index, detection):
    options = {"coordinator_bind_address": address, "cluster_detection_method": detection}
    return (address, count, index), options | {"initialization_timeout": 360}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--distributed", joining(None, None, None, None)),
        (
            "--coordinator 127.0.0.1:9 --num-processes 3 --process-id 2",
            joining("127.0.0.1:9", 3, 2, "deactivate"),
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


@pytest.fixture
def lead(refusal, monkeypatch):
    monkeypatch.delattr(jax.distributed, "initialize")  # it would crash the process
    return lambda at: refusal("--coordinator", at, "--num-processes", 2, "--process-id", 0)


def test_a_busy_port_is_named(lead):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert f"cannot listen on {address}: {os.strerror(errno.EADDRINUSE)}." in lead(address)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("getaddrinfo", socket.gaierror(socket.EAI_NONAME, "Name or service not known")),
        ("create_server", OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")),
    ],
)
def test_an_address_that_is_not_this_hosts_is_named(lead, monkeypatch, function, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(socket, function, fail)
    assert error.strerror in lead("127.0.0.1:9")


def test_help_says_how_many_processes_to_start(command, capsys):
    with pytest.raises(SystemExit):
        command("--help")
    assert "one per GPU on Slurm or Open MPI" in " ".join(capsys.readouterr().out.split())
