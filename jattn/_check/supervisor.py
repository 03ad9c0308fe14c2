"""Runs each backend in a process of its own, so that a crash or a hang costs only that one.

It starts no JAX backend itself, as a TPU belongs to one process at a time.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

Row = dict[str, Any]

WORKER = [sys.executable, "-m", "jattn._check.worker"]
MARK = "jattn row: "
LOG_LINES = 200
GRACE_SECONDS = 20  # for a worker to start, and to say where it hung


def rows(
    task: str,
    backend: str,
    cases: Sequence[Any],
    seconds: float,
    command: Sequence[str] | None = None,
    **job: Any,
) -> Iterator[Row]:
    """One row for each case, as it comes. After a crash a new worker takes up the next case."""
    deadline, waiting = time.monotonic() + seconds, deque(cases)
    while waiting:
        left = deadline - time.monotonic()
        found: Iterator[Row] = iter([{"result": "not run"}])
        if left > 0:
            job |= {"task": task, "backend": backend, "cases": list(waiting), "seconds": left}
            found = _one_worker(command or WORKER, job)
        for row in found:
            yield {"backend": backend, "case": waiting.popleft(), **row}


def _one_worker(command: Sequence[str], job: dict[str, Any]) -> Iterator[Row]:
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    deadline, rows_left = time.monotonic() + job["seconds"], len(job["cases"])
    log: deque[str] = deque(maxlen=LOG_LINES)
    with subprocess.Popen(
        [*command, json.dumps(job)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
    ) as worker:
        killer = threading.Timer(job["seconds"] + GRACE_SECONDS, worker.kill)
        killer.start()
        try:
            for line in worker.stdout or ():
                if not line.startswith(MARK):
                    log.append(line)
                    continue
                row, _ = json.JSONDecoder().raw_decode(line, len(MARK))
                rows_left = 0 if row["result"] == "failed" else rows_left - 1
                log.clear()
                yield row
            worker.wait()
        finally:
            killer.cancel()
            worker.kill()
    if rows_left:
        result = "timed out" if time.monotonic() >= deadline else "crashed"
        yield {"result": result, "log": f"{''.join(log)}exit status {worker.returncode}"}
