"""The compiled functions: start, train, evaluate and generate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from train.config import Config
from train.model import Transformer, empty_caches
from train.tasks import Batch


class State(NamedTuple):
    params: Any
    optimizer: optax.OptState


def _optimizer(config: Config) -> optax.GradientTransformation:
    peak, warmup_steps = config.learning_rate, int(config.warmup * config.steps)
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warmup_steps + 1), peak, warmup_steps, config.steps, end_value=peak / 50
    )
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        optax.adamw(
            schedule,
            b2=0.98,
            weight_decay=config.weight_decay,
            mask=lambda params: jax.tree.map(lambda array: array.ndim > 1, params),
        ),
    )


# This runs once, and optimizing its random numbers would take seconds.
@functools.partial(
    jax.jit, static_argnames="config", compiler_options={"xla_backend_optimization_level": 0}
)
def initial_state(config: Config) -> State:
    tokens = jnp.zeros(config.context, jnp.int32)
    params = Transformer(config).init(jax.random.key(config.seed), tokens)["params"]
    return State(params, _optimizer(config).init(params))


def _score_sequence(
    config: Config, params: Any, tokens: jax.Array, scored: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One sequence's summed loss, and how many of its scored tokens are predicted wrongly."""
    logits, _ = Transformer(config).apply({"params": params}, tokens[:-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])
    wrong = jnp.argmax(logits, axis=-1).astype(tokens.dtype) != tokens[1:]
    return losses.sum(where=scored[1:]), wrong.sum(where=scored[1:])


def _score_batch(config: Config, params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    score = functools.partial(_score_sequence, config, params)
    return jax.vmap(score)(jnp.asarray(batch.tokens), jnp.asarray(batch.scored))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def train_step(config: Config, state: State, batch: Batch) -> tuple[State, jax.Array]:
    """Nothing here mentions devices: jit splits the work as the batch is split."""

    def mean_loss(params: Any) -> jax.Array:
        losses, _ = _score_batch(config, params, batch)
        return losses.sum() / batch.scored.sum(dtype=losses.dtype)

    loss, gradients = jax.value_and_grad(mean_loss)(state.params)
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes its step count with floats.
        updates, optimizer = _optimizer(config).update(gradients, state.optimizer, state.params)
    return State(optax.apply_updates(state.params, updates), optimizer), loss


@functools.partial(jax.jit, static_argnames="config")
def evaluation_sums(config: Config, params: Any, batch: Batch) -> jax.Array:
    """Loss, scored tokens, right answers and answers. An answer is a byte or a whole sequence."""
    losses, wrong = _score_batch(config, params, batch)
    tokens = batch.scored.sum(axis=1)
    if config.task == "text":
        right, answers = tokens - wrong, tokens
    else:
        right, answers = (wrong == 0) & (tokens > 0), tokens > 0
    return jnp.stack([each.sum().astype(losses.dtype) for each in (losses, tokens, right, answers)])


@functools.partial(jax.jit, static_argnames=("config", "prompt_length"))
def generate(
    config: Config, params: Any, batch: Batch, prompt_length: int, temperature: float
) -> jax.Array:
    """The batch's tokens, with the model's own choice in place of each scored one."""
    names = {config.backend} if isinstance(config.backend, str) else set(config.backend)
    if names & {"cudnn", "splash"}:  # neither takes a single query
        config = dataclasses.replace(config, backend="auto")
    decode = functools.partial(Transformer(config).apply, {"params": params})

    def choose_and_feed(carry: Any, column: Any) -> tuple[Any, jax.Array]:
        (logits, caches), (given, scored, key) = carry, column
        noise = temperature * jax.random.gumbel(key, logits.shape, logits.dtype)
        token = jnp.where(scored, jnp.argmax(logits + noise, axis=-1).astype(given.dtype), given)
        logits, caches = decode(token[:, None], caches)
        return (logits[:, 0], caches), token

    prompts = batch.tokens[:, :prompt_length]
    logits, caches = decode(prompts, empty_caches(config, params, *batch.tokens.shape))
    given, scored = batch.tokens[:, prompt_length:].T, batch.scored[:, prompt_length:].T
    keys = jax.random.split(jax.random.key(config.seed), len(given))
    _, rest = jax.lax.scan(choose_and_feed, (logits[:, -1], caches), (given, scored, keys))
    return jnp.concatenate([prompts, rest.T], axis=1)
