"""The whole idea in one file: an attention layer learns to reverse a sequence.

Run it with `python -m train.minimal`.
"""

from typing import Any

import chex
import flax.linen as nn
import jax
import optax

import jattn

SYMBOLS, LENGTH, WIDTH = 10, 12, 32
STEPS, BATCH, TEST_SIZE = 100, 64, 1000


class Model(nn.Module):
    """Written for one sequence: vmap adds the batch."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        chex.assert_shape(tokens, (LENGTH,))
        positions = self.param("positions", nn.initializers.normal(1.0), (LENGTH, WIDTH))
        x = nn.Embed(SYMBOLS, WIDTH)(tokens) + positions
        # The only step in which one position can learn of another.
        x = x + jattn.MultiHeadAttention(num_heads=2)(x)
        chex.assert_shape(x, (LENGTH, WIDTH))
        return nn.Dense(SYMBOLS)(x)


model = Model()
optimizer = optax.adam(1e-2)
predict = jax.vmap(model.apply, in_axes=(None, 0))


def examples(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Random sequences and their answers: 3 1 4 becomes 4 1 3."""
    tokens = jax.random.randint(key, (count, LENGTH), 0, SYMBOLS)
    return tokens, tokens[:, ::-1]


def mean_loss(params: Any, tokens: jax.Array, answers: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, tokens), answers).mean()


@jax.jit
def train_step(params: Any, state: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(mean_loss)(params, *examples(key, BATCH))
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    tokens, answers = examples(test_key, TEST_SIZE)
    params = jax.jit(model.init)(init_key, tokens[0])
    state = optimizer.init(params)

    for step in range(1, STEPS + 1):
        params, state, loss = train_step(params, state, jax.random.fold_in(train_key, step))
        if step % 20 == 0:  # Printing waits for the device, so it is done seldom.
            print(f"step {step:3}  loss {loss:.4f}")

    predicted = jax.jit(predict)(params, tokens).argmax(axis=-1)
    print(f"input     {tokens[0]}\npredicted {predicted[0]}")
    right = (predicted == answers).all(axis=-1).mean()
    print(f"{right:.1%} of {TEST_SIZE} new sequences are reversed without a mistake.")


if __name__ == "__main__":
    main()
