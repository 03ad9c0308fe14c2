"""Data parallelism: every device holds the whole model and a share of each batch."""

import os
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from train.config import Config
from train.errors import TrainError
from train.tasks import Batch

_MESSAGE_BYTES = 1024


def describe() -> str:
    first, processes = jax.devices()[0], jax.process_count()
    kind = "" if first.device_kind == first.platform else f" ({first.device_kind})"
    where = f" in {processes} processes" if processes > 1 else ""
    return f"{jax.device_count()} x {first.platform}{kind}{where}"


def check_memory(config: Config) -> None:
    """Refuse what cannot fit even by a low estimate, before the system kills it without a word."""
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if available is None and jax.default_backend() == "cpu" and sys.platform != "win32":
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    tokens = config.batch_size * config.context // jax.device_count()
    per_token = 16 * config.num_layers * config.d_model + 4 * config.vocabulary
    needed = 12 * config.matrix_parameters + tokens * per_token
    if available and needed > available:
        raise TrainError(
            f"This config needs over {needed / 2**30:,.1f} GiB on each device, which has "
            f"{available / 2**30:,.1f}. Lower batch_size, length, d_model or num_layers."
        )


def _place(tree: Any, spec: PartitionSpec) -> Any:
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "batch"), spec)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, lambda at: array[at]),
        tree,
    )


def replicate(tree: Any) -> Any:
    return _place(tree, PartitionSpec())


def shard(batch: Batch, rows: int) -> Batch:
    """Split over the devices, after adding unscored rows up to `rows` and an even split."""
    extra = rows + -rows % jax.device_count() - len(batch.tokens)
    padded = jax.tree.map(lambda array: np.pad(array, ((0, extra), (0, 0))), batch)
    return _place(padded, PartitionSpec("batch"))


def gather(message: str) -> list[str]:
    """Every process's message. All of them must call this at the same point."""
    if jax.process_count() == 1:
        return [message]
    data = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
    return [row.tobytes().decode(errors="replace").rstrip() for row in rows]
