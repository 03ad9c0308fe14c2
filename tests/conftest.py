import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from jattn._backends.native import library
from jattn._dispatch import choice
from jattn._engine.loops.online import Tiled
from tests.support import flax_nnx
from tests.support.cudnn_stand_ins import cudnn_lowering, cudnn_values  # noqa: F401
from tests.support.tpu import splash  # noqa: F401

pytest_plugins = ["tests.support.completeness", "tests.support.sampling"]

# The suite's time goes into compiling small programs that run once.
if not os.environ.get("JATTN_OPTIMIZE"):
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # over three times as fast; later releases lack the first
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
gc.set_threshold(100_000)  # tracing makes many short-lived objects
# A program found in this cache still counts for the `compilations` fixture.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU, not TF32
# Users may turn these on, so jattn must not lean on promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would compile for many minutes
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("JATTN_EXAMPLES", "12")),
)
settings.load_profile("seeded")


def pytest_runtest_logreport(report):
    if report.failed:  # pytest's own report comes only when all the tests have run
        errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
        print(f"\nJust failed: {report.nodeid}", *errors[:5], sep="\n", flush=True)


def pytest_runtest_setup(item):
    if flax_nnx.BROKEN and item.get_closest_marker("nnx"):
        (pytest.fail if os.environ.get("JATTN_REQUIRE_NNX") else pytest.skip)(flax_nnx.BROKEN)


def small_tiles(call, platform):
    *leading, q_len, k_len = call.shape
    return (*[1] * len(leading), min(q_len, 4), min(k_len, 5))


def wide_tiles(call, platform):
    *leading, q_len, k_len = call.shape
    return (*leading, min(q_len, 6), min(k_len, 4))


# Tiny tiles put many edges into small inputs: one head at a time as on a CPU, and all at once as
# on an accelerator.
choice.BACKENDS["small-tiles"] = lambda: Tiled(small_tiles)
choice.BACKENDS["wide-tiles"] = lambda: Tiled(wide_tiles)
choice.BACKENDS["one-tile"] = lambda: Tiled(
    lambda call, platform: call.shape
)  # as auto runs small calls


@pytest.fixture(params=["reference", "small-tiles", "wide-tiles", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def native():
    if jax.default_backend() != "cpu":
        pytest.skip("the native kernel runs on a CPU")
    if reason := library.missing():
        (pytest.fail if os.environ.get("JATTN_REQUIRE_NATIVE") else pytest.skip)(reason)
    return "native"


@pytest.fixture
def promotion():
    """JAX's usual rules, for a test that runs code other than ours."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def compilations():
    """Gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
