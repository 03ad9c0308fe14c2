"""`linear_attention` under JAX's transformations, its memory, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn import linear_attention, masks
from tests.support.linear import assert_close, derivative, problem, recurrence
from tests.support.tpu import pretend

ARRAYS = problem(np.random.default_rng(0), heads=(2, 2, 4), seq=6)
DIRECTIONS = problem(np.random.default_rng(1), heads=(2, 2, 4), seq=6)


def attend(arrays, **options):
    return linear_attention(**arrays, **options, return_state=True)


def loss(arrays, **options):
    return sum((x**2).sum() for x in attend(arrays, **options))


def assert_trees_close(got, want):
    jax.tree.map(lambda x, y: assert_close(x, np.asarray(y)), got, want)


def test_forward_mode():
    got = jax.jit(lambda x, dx: jax.jvp(attend, (x,), (dx,))[1])(ARRAYS, DIRECTIONS)
    assert_trees_close(list(got), derivative(ARRAYS, DIRECTIONS))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["forward over reverse", "reverse twice", "forward twice"])
def test_second_derivatives(order):
    def second(arrays, backend):
        f = functools.partial(loss, backend=backend)

        def slope(f):
            return lambda x: jax.jvp(f, (x,), (DIRECTIONS,))[1]

        if order == "reverse twice":
            return jax.grad(lambda x: (jax.grad(f)(x)["k"] * DIRECTIONS["k"]).sum())(arrays)
        return slope(slope(f) if order == "forward twice" else jax.grad(f))(arrays)

    assert_trees_close(
        *(jax.jit(second, static_argnums=1)(ARRAYS, x) for x in ("auto", "reference"))
    )


@pytest.mark.parametrize("backend", ["auto", pytest.param("tiled", marks=pytest.mark.slow)])
def test_vmap_of_some_arguments_around_remat_and_a_gradient(backend):
    def gradients(v, n, backend):
        f = functools.partial(loss, mask=masks.lengths(n), backend=backend)
        return jax.grad(jax.checkpoint(f))(ARRAYS | {"v": v})

    mapped = jax.jit(jax.vmap(gradients, (1, 0, None)), static_argnums=2)
    arguments = np.stack([ARRAYS["v"], DIRECTIONS["v"]], 1), np.array([[6, 2, 0], [1, 6, 4]])
    assert_trees_close(mapped(*arguments, backend), mapped(*arguments, "reference"))


@pytest.mark.slow
def test_many_batch_axes():
    """JAX 0.10 gives garbage on a CPU for some large sums over 8 axes."""
    arrays = problem(np.random.default_rng(0), batch=2, seq=64, d_k=33, d_v=65)
    arrays = {name: x[:, None, None, None] for name, x in arrays.items()}
    run = jax.jit(jax.grad(loss), static_argnames="backend")
    assert_trees_close(run(arrays, backend="tiled"), run(arrays, backend="auto"))


def test_export_with_a_symbolic_batch_and_length():
    b, t = jax.export.symbolic_shape("b, t")
    arrays = {name: ARRAYS[name] for name in "qkv"}
    types = {
        n: jax.ShapeDtypeStruct((b, x.shape[1], t, x.shape[3]), "f4") for n, x in arrays.items()
    }
    exported = jax.export.export(jax.jit(attend))(types)
    assert_trees_close(exported.call(arrays), recurrence(**arrays))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_an_accelerator_gets_matrix_products(platform):
    arrays = problem(np.random.default_rng(0), seq=200, decay="feature")
    with pretend(*{"tpu": ("TPU v5e", "tpu"), "cuda": ("NVIDIA A100", "gpu")}[platform]):
        traced = jax.jit(jax.grad(loss)).trace(arrays)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text and "custom_call" not in text


def test_one_token_updates_a_donated_state_in_place(native):
    arrays = problem(np.random.default_rng(0), heads=(2, 2, 4), seq=1, d_k=48, d_v=64)
    state = arrays.pop("state")
    step = jax.jit(lambda state, arrays: attend(arrays, state=state), donate_argnums=0)
    program = step.lower(state, arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < state.nbytes / 10
    assert_trees_close(program(jnp.array(state), arrays), recurrence(**arrays, state=state))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "tiled"])
@pytest.mark.parametrize(("shape", "gates"), [((1, 8, 4096, 128), 3), ((2, 7, 3001, 96), 4)])
def test_training_temporaries_are_at_most_twice_the_inputs(backend, shape, gates):
    shapes = dict.fromkeys("qkv", shape) | {"log_decay": shape[:gates], "beta": shape[:3]}
    arrays = {name: jax.ShapeDtypeStruct(each, "f4") for name, each in shapes.items()}
    program = jax.jit(jax.grad(functools.partial(loss, backend=backend))).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes <= 2 * 3 * 4 * np.prod(shape)


def test_the_named_kernel_never_falls_back(native):
    with pytest.raises(ValueError, match="cannot do forward mode"):
        jax.jvp(functools.partial(attend, backend="native"), (ARRAYS,), (DIRECTIONS,))
    with jax.enable_x64(), pytest.raises(ValueError, match="the call is in float64"):
        attend(ARRAYS | {"v": ARRAYS["v"].astype(float)}, backend="native")
    with pretend("TPU v5e", "tpu"), pytest.raises(ValueError, match="the device is tpu"):
        jax.eval_shape(functools.partial(attend, backend="native"), ARRAYS)


def test_traced_kv_ids_that_differ_give_nan():
    ids = np.zeros((3, 6), int)
    run = jax.jit(lambda kv_ids: attend(ARRAYS, mask=masks.segments(ids, kv_ids))[0])
    assert np.isnan(run(ids + np.array([[0], [1], [0]]))).any((1, 2, 3)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((6, 5), "f4")}, "same rank"),
        ({"v": np.ones((3, 6, 4, 7), "f4")}, "swap the axes"),
        ({"q": np.ones((3, 2, 6, 4), "f4")}, "same width"),
        ({"q": np.ones((3, 4, 6, 5), "f4")}, "Either k has v's heads"),
        ({"k": np.ones((2, 2, 6, 5), "f4")}, "q's size, or size 1"),
        ({"v": np.ones((3, 4, 6, 7), int)}, "astype"),
        ({"log_decay": np.ones((3, 6, 4), "f4")}, r"\(3, 4, 6\) or, for each feature"),
        ({"beta": np.ones((3, 4, 6, 1), "f4")}, r"beta must be \[..., v_heads, seq\]"),
        ({"state": np.ones((3, 4, 7, 5), "f4")}, r"here \(3, 4, 5, 7\)"),
        ({"scale": np.inf}, "finite"),
        ({"backend": "cudnn"}, "must be one of"),
        ({"mask": masks.window(2)}, "got a window"),
        ({"mask": masks.prefix_lm(2)}, "jattn.attention for any other mask"),
        ({"mask": np.tri(6, dtype=bool)}, "got an array"),
        ({"mask": masks.padding([1, 1])}, "one entry per key"),
        ({"mask": masks.segments([0] * 6, [1] * 6)}, "Leave kv_ids out"),
    ],
)
def test_mistakes_name_their_fix(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attend(ARRAYS | change)
