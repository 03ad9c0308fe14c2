import jax
import numpy as np
import pytest

from tests.support.linear import layer_output
from train import loop, model, steps
from train.config import Config
from train.manage import config_files
from train.tasks import Batch, make_task

SIZES = {"length": 3, "symbols": 7, "d_model": 8, "num_heads": 2, "batch_size": 5}


def random_params(config):
    rng = np.random.default_rng(0)
    shapes = steps.initial_state.eval_shape(config).params
    return jax.tree.map(lambda leaf: rng.normal(0, 0.7, leaf.shape).astype(np.float32), shapes)


def oracle_logits(config, params, tokens):
    """The model on one sequence, in float64 NumPy."""
    params = jax.tree.map(np.float64, params)
    length, half = len(tokens), config.head_width // 2

    def norm(x, layer):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * layer["scale"]

    def rotate(x):
        turns = np.exp(1j * np.outer(np.arange(length), 10_000.0 ** (-np.arange(half) / half)))
        turned = (x[..., :half] + 1j * x[..., half:]) * turns
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def softmax_attention(kernels, y):
        q, k, v = (
            np.einsum("tf,fhd->htd", y, kernels[name]["kernel"])
            for name in ("query", "key", "value")
        )
        if config.positions == "rope":
            q = rotate(q + kernels["query"]["bias"][:, None])
            k = rotate(k + kernels["key"]["bias"][:, None])
        weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(config.head_width)))
        heads = weights / weights.sum(-1, keepdims=True) @ v
        return np.einsum("htd,hdf->tf", heads, kernels["out"]["kernel"])

    x = params["tokens"]["embedding"][tokens]
    if config.positions == "learned":
        x = x + params["positions"]["embedding"][:length]
    for index in range(config.num_layers):
        block = params[f"block_{index}"]
        y, kernels = norm(x, block["attention_norm"]), block["attention"]
        x = x + (softmax_attention if index in config.softmax_blocks else layer_output)(kernels, y)
        hidden = np.maximum(norm(x, block["mlp_norm"]) @ block["up"]["kernel"], 0)
        x = x + hidden @ block["down"]["kernel"]
    return norm(x, params["norm"]) @ params["logits"]["kernel"]


def oracle_greedy(config, params, batch):
    tokens = batch.tokens.copy()
    for row, at in zip(*np.nonzero(batch.scored), strict=True):
        tokens[row, at] = oracle_logits(config, params, tokens[row, :at])[-1].argmax()
    return tokens


@pytest.mark.parametrize(
    ("task", "positions", "linear"),
    [("sort", "learned", 0), ("recall", "rope", 0), ("recall", "learned", 1)],
)
def test_decoding_through_the_cache_equals_full_passes(task, positions, linear):
    config = Config(task=task, positions=positions, linear_layers=linear, **SIZES)
    params, batch = random_params(config), make_task(config).samples(6)
    generated = steps.generate(config, params, batch, int(batch.scored[0].argmax()), 0.0)
    expected = oracle_greedy(config, params, batch)
    assert len(set(expected[batch.scored])) > 1
    np.testing.assert_array_equal(generated, expected)


@pytest.mark.parametrize(("task", "accuracy"), [("reverse", 4 / 7), ("text", 18 / 21)])
def test_evaluation_counts_whole_sequences_or_bytes_and_no_padding(task, accuracy):
    config = Config(task=task, text_file="unread" if task == "text" else "", **SIZES)
    params = random_params(config)
    tokens = np.random.default_rng(1).integers(7, size=(7, config.context + 1), dtype=np.int32)
    scored = np.indices(tokens.shape)[1] > config.context - 3
    tokens = oracle_greedy(config, params, Batch(tokens, scored))
    tokens[:3, -1] = (tokens[:3, -1] + 1) % config.vocabulary

    logits = np.stack([oracle_logits(config, params, row[:-1]) for row in tokens])
    chosen = np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    loss = (np.log(np.exp(logits).sum(-1)) - chosen)[scored[:, 1:]].mean()
    assert loop.evaluate(config, params, Batch(tokens, scored)) == pytest.approx(
        {"eval_loss": loss, "eval_accuracy": accuracy}, rel=1e-5
    )


def test_the_size_limit_counts_the_real_matrices():
    config = Config(**SIZES)
    arrays = jax.tree.leaves(random_params(config))
    assert config.matrix_parameters == sum(array.size for array in arrays if array.ndim > 1)


def test_the_text_config_leaves_the_reference_backend():
    config = Config(**config_files.read_settings(config_files.find("text")), text_file="unread")
    assert model.attention_backend(config) in ("tiled", "native")


@pytest.mark.parametrize(("platform", "name"), [("cuda", "accelerator"), ("tpu", "text")])
def test_the_training_step_lowers_for_accelerators(platform, name):
    settings = config_files.read_settings(config_files.find(name))
    settings |= {"num_layers": 1, "text_file": "unread" if name == "text" else ""}
    config = Config(**settings)
    state = steps.initial_state.eval_shape(config)
    shape = (config.batch_size, config.context + 1)
    batch = Batch(np.zeros(shape, np.int32), np.ones(shape, bool))
    traced = steps.train_step.trace(config, state, batch)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.dot_general" in text
    assert "custom_call @jattn" not in text
    assert ("xbf16>" in text) == (config.dtype == "bfloat16")


@pytest.mark.parametrize(
    "settings",
    [{}, {"task": "text", "text_file": "unread", "positions": "rope", "dtype": "bfloat16"}],
    ids=["learned", "rope"],
)
def test_every_step_traces_in_the_strict_modes(settings):
    """With x64, as the other tests already run these modes without it."""
    config = Config(num_layers=1, **SIZES, **settings)
    shape = (config.batch_size, config.context + 1)
    batch = Batch(np.zeros(shape, np.int32), np.ones(shape, bool))
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(),
    ):
        state = steps.initial_state.eval_shape(config)
        assert steps.train_step.eval_shape(config, state, batch)[1].dtype == np.float32
        assert steps.evaluation_sums.eval_shape(config, state.params, batch).shape == (4,)
        assert steps.generate.eval_shape(config, state.params, batch, 2, 0.7).shape == shape


@pytest.mark.parametrize("backend", ["cudnn", "splash", ("cudnn", "splash")])
def test_a_backend_that_cannot_decode_still_gives_samples(backend):
    config = Config(num_layers=1, **SIZES, backend=backend)
    shape = (config.batch_size, config.context + 1)
    batch = Batch(np.zeros(shape, np.int32), np.ones(shape, bool))
    params = steps.initial_state.eval_shape(Config(num_layers=1, **SIZES)).params
    assert steps.generate.eval_shape(config, params, batch, 2, 0.7).shape == shape
