"""Run a kernel in Pallas's interpreter, in a process of its own.

The interpreter parks a thread of XLA's CPU pool at each barrier that a warpgroup waits at, and with
few cores the pool runs dry and hangs. Only a new process can be given a larger one. A callback is
needed anyway, as the interpreter has ordered effects, which a lowering rule may not have.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import jax

_ENVIRONMENT = {
    "PJRT_NPROC": "8",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiling takes longer than running
    "PYTHONWARNINGS": "ignore::RuntimeWarning",  # NumPy's, on products with NaN that is then masked
}
_one_at_a_time = threading.Lock()


def interpreted(kernel: Callable[[Any], Any], operands: Any, result_types: Any) -> Any:
    """`kernel(operands)`. The kernel must be one that `pickle` can send."""
    sent = pickle.dumps(kernel)

    def ask(operands: Any) -> Any:
        request = sent, jax.device_get(operands)
        with _one_at_a_time:
            worker = _worker()
            try:
                pickle.dump(request, worker.stdin)
                worker.stdin.flush()
                error, results = pickle.load(worker.stdout)
                if error:
                    raise RuntimeError(f"The mosaic kernel failed in the interpreter:\n{error}")
            except BaseException:  # the interpreter's memory is left in disorder
                _worker.cache_clear()
                _stop(worker)
                raise
        return results

    # XLA may yet split this call over a mesh that no type shows, and would then crash on the
    # callback. JAX raises an error first if the callback names a device.
    device = None
    if jax.device_count() > 1 and jax.sharding.get_abstract_mesh().empty:
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return jax.pure_callback(ask, result_types, operands, sharding=device)


@functools.cache
def _worker() -> Any:
    worker = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with worker:
        worker.kill()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the interpreter prints
    jitted = functools.lru_cache(32)(lambda sent: jax.jit(pickle.loads(sent)))
    reply: tuple[str | None, Any]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        sent, operands = pickle.load(sys.stdin.buffer)
        try:
            reply = None, jax.device_get(jitted(sent)(operands))
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()
