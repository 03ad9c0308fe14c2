"""A kernel brings two passes and a list of what it takes. The engine gives it the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jattn
from jattn import masks, scores
from jattn._dispatch import choice
from jattn._dispatch.options import Options
from jattn._engine.call import Call
from jattn._engine.device import Device, target
from jattn._engine.keys import Keys
from jattn.masks import _kinds as kinds
from tests.support import oracle, toy_kernel
from tests.support.problems import Problem, normal

Q, K, V = normal(0, 4, 7, 6), normal(1, 2, 9, 6), normal(2, 2, 9, 3)
H100, TPU = Device("cuda", "NVIDIA H100 80GB HBM3", 9.0), Device("tpu", "TPU v5 lite")
DEVICES = {"native": Device("cpu", "cpu"), "cudnn": H100, "mosaic": H100, "splash": TPU}
ALL_KERNELS = [name for name in DEVICES if name in choice.BACKENDS]


@pytest.fixture
def toy():
    with toy_kernel.registered() as passes:
        yield passes


def attend(backend):
    return lambda q, k=K: jattn.attention(q, k, V, mask=masks.causal(), q_offset=1, backend=backend)


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).sum())


def test_it_matches_the_oracle_and_inherits_sinks(toy):
    Problem("causal", sinks=True).check(backend="toy")
    assert toy == ["forward", "backward"]


@pytest.mark.parametrize(
    ("transform", "passes"),
    [
        (lambda f: jax.vmap(f, (None, 0))(Q, np.stack([K, -K, 2 * K])), {"forward"}),
        (lambda f: jax.vmap(gradient(f))(np.stack([Q, -Q, 2 * Q])), {"forward", "backward"}),
        (lambda f: jax.jvp(f, (Q, K), (Q[::-1], K[::-1])), {"forward"}),
        (lambda f: jax.jvp(gradient(f), (Q,), (Q[::-1],)), {"forward", "backward"}),
        (lambda f: gradient(gradient(f))(Q), {"forward", "backward"}),
    ],
    ids=["vmap", "vmap of grad", "jvp", "hessian-vector product", "gradient of gradient"],
)
def test_it_inherits_every_transformation(toy, transform, passes):
    got, wanted = (jax.jit(lambda x=x: transform(attend(x)))() for x in ("toy", "reference"))
    jax.tree.map(oracle.assert_close, got, wanted)
    assert set(toy) == passes


def test_the_platform_picks_the_kernel_at_lowering(monkeypatch):
    with toy_kernel.registered("cuda") as passes, monkeypatch.context() as patch:
        patch.setattr(choice, "BACKENDS", {x: choice.BACKENDS[x] for x in ("toy", "tiled")})
        traced = jax.jit(gradient(attend("auto"))).trace(Q)
        traced.lower(lowering_platforms=("cpu",))
        assert not passes
        traced.lower(lowering_platforms=("cuda",))
        assert passes == ["forward", "backward"]
        with pytest.raises(ValueError, match="only on an NVIDIA GPU"):
            attend("toy")(Q)


def test_auto_leaves_a_kernel_alone_that_has_not_passed_on_hardware():
    call = jax.eval_shape(Options.of((7,)).on_grid, Q, Keys(Q, Q))
    assert "real hardware" in choice.BACKENDS["mosaic"]().drawback(call, H100)


def test_explain_says_what_runs_backward(toy):
    plan = jattn.explain(Q, K, V, bias=np.zeros((7, 9), "f4"), backend="toy")
    assert plan.backward == {"q": "toy", "k": "toy", "v": "toy", "bias": "tiled"}
    assert "backward for bias: tiled" in str(plan)


class EvenKeys(kinds.Window):
    def allows(self, positions):
        return positions.key % 2 == 0


class Louder(scores.ScoreMod):
    def on_grid(self, grid):
        return self


class CallWithTemperature(Call):
    temperature: float | None = struct.field(pytree_node=False, default=None)


def refusal(name, call):
    try:
        choice.choose(name, call, DEVICES[name])
    except ValueError as error:
        return str(error)


@pytest.mark.new_jax
@pytest.mark.parametrize("name", ALL_KERNELS)
def test_every_kernel_refuses_a_new_kind_or_option(name, request):
    if name == "cudnn":
        request.getfixturevalue("cudnn_lowering")

    def call(**options):
        q = jax.ShapeDtypeStruct((2, 4, 256, 128), jnp.bfloat16)
        return jax.eval_shape(
            Options.of((2, 256), precision="default", **options).on_grid, q, Keys(q, q)
        )

    if reason := refusal(name, call(mask=masks.causal())):
        assert "JAX" in reason or "C++" in reason
        pytest.skip(reason)
    assert "EvenKeys" in refusal(name, call(mask=masks.causal() & EvenKeys(3, 0)))
    assert "score_mod" in refusal(name, call(score_mod=Louder()))
    assert "no temperature" in refusal(name, CallWithTemperature(**vars(call()), temperature=2.0))


@pytest.mark.parametrize("backend", ["auto", "small-tiles"])
def test_a_subclass_of_a_mask_is_not_run_as_its_parent(backend):
    output = jattn.attention(Q, K, V, mask=EvenKeys(0, 0), q_offset=0, backend=backend)
    oracle.assert_close(output, oracle.attention(Q, K, V, allowed=np.arange(9) % 2 == 0)[0])


def test_a_share_of_the_queries_is_not_aligned():
    call = Options.of((7,), mask=masks.causal()).on_grid(q := jnp.asarray(Q), Keys(q, q))
    share = jax.tree.map(lambda x: x[:, :, 3:] if x.shape[2] == 7 else x, call)
    assert call.aligned
    assert not share.aligned


@pytest.mark.parametrize(
    ("kind", "platform", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "gpu", ("cuda", 9.0)),
        ("NVIDIA A100-SXM4-40GB", "gpu", ("cuda", 8.0)),
        ("NVIDIA B200", "gpu", ("cuda", 10.0)),
        ("NVIDIA of the future", "gpu", ("cuda", None)),
        ("TPU v5 lite", "tpu", ("tpu", None)),
    ],
)
def test_the_device_is_the_abstract_meshs(kind, platform, expected):
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        assert (target().platform, target().capability) == expected
    assert target().kind == jax.devices()[0].device_kind
