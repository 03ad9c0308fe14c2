"""Several processes: joining them, and failing together."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax

from train import devices
from train.errors import TrainError
from train.manage import display

_GRACE_SECONDS = 60  # JAX aborts at its own time limit, so that one has to come later


def join(
    coordinator: str | None, num_processes: int | None, process_id: int | None, seconds: int
) -> None:
    """Wait up to `seconds` for all the processes. Without a coordinator, JAX looks for them."""
    if coordinator and process_id == 0:
        _check_can_listen(coordinator)
    where = f" at {coordinator}" if coordinator else ""
    late = (
        f"Not all the processes met{where} within {seconds} s. Check that each one started, that "
        "each can reach process 0, and that they agree on its address and on their number. To "
        "wait longer, raise --join-timeout."
    )
    # No exception can interrupt JAX's wait, so the time limit and Ctrl-C end the process.
    timer = threading.Timer(seconds, exit_now, [late])
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    timer.start()
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            coordinator_bind_address=coordinator,  # JAX's default is every interface
            cluster_detection_method="deactivate" if coordinator else None,
            initialization_timeout=seconds + _GRACE_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise TrainError(
            f"Could not join the other processes ({error}). Give each one --coordinator, "
            "--num-processes and its own --process-id."
        ) from error
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)


def _check_can_listen(coordinator: str) -> None:
    """JAX crashes on an address that it cannot listen on."""
    host, _, port = coordinator.rpartition(":")
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise TrainError(
            f"Process 0 cannot listen on {coordinator}: {cause}. Give every process a "
            "--coordinator with an address of this host and a free port."
        ) from error


def exit_now(message: str) -> NoReturn:
    """Fail at once. An ordinary exit would wait for the other processes, and then abort."""
    display.say_error(message)
    os._exit(1)


def is_leader() -> bool:
    """Whether this is the one process that prints and writes."""
    return jax.process_index() == 0


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Make an error in one process end all of them, which would otherwise wait for it."""
    try:
        yield
    except Exception as error:
        devices.gather(str(error) or repr(error))
        raise
    for index, message in enumerate(devices.gather("")):
        if message:
            raise TrainError(f"Process {index} failed: {message}")
