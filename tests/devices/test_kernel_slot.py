"""A kernel inherits sharding with no code of its own."""

import pytest
from jax import P

from tests.devices.test_data_parallel import KINDS, check
from tests.devices.test_parallel import SEQUENCE, SHAPE, split
from tests.support import toy_kernel
from tests.support.problems import Problem


@pytest.mark.parametrize("kind", KINDS)
def test_batch_and_heads(kind):
    with toy_kernel.registered() as passes:
        check("toy", kind, P("data", "model"), Problem(batch=8, kv_heads=2), data=2, model=2)
    assert set(passes) == {"forward", "backward"}


def test_sequence():
    with toy_kernel.registered() as passes:
        Problem("causal", **SHAPE).check(attention=split("explicit", *SEQUENCE), backend="toy")
    assert set(passes) == {"forward", "backward"}
