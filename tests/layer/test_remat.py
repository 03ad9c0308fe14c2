"""With the checkpoint name "jattn" saved, remat does not run the forward kernel again."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jattn
from tests.support import layers, oracle
from tests.support.problems import normal

X = normal(0, 2, 37, 12)


def training_step(policy, **settings):
    """How many kernel calls it has, and its gradients."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            sizes = {"num_heads": 6, "num_kv_heads": 3, "d_k": 4, "rope": jattn.Rope("half")}
            attend = jattn.MultiHeadAttention(**sizes, sinks=True, name="attend", **settings)
            return x + attend(x, mask=jattn.masks.causal()), None

    axes = {"variable_axes": {"params": 0, "intermediates": 0}, "split_rngs": {"params": True}}
    model = nn.scan(nn.remat(Block, policy=policy, prevent_cse=False), length=2, **axes)()
    variables = layers.random_like(jax.eval_shape(model.init, jax.random.key(0), X, None))

    def loss(variables):
        (y, _), state = model.apply(variables, X, None, mutable="intermediates")
        sown = state.get("intermediates", {}).get("attend", {}).get("attention_statistics", ())
        return jnp.sin(y).sum(), [each.max_score for each in sown]

    step = jax.jit(jax.grad(loss, has_aux=True)).lower(variables).compile()
    return step.as_text().count('custom_call_target="jattn'), step(variables)[0]


def test_the_forward_kernel_runs_once_also_when_max_score_is_sown(native):
    named = jax.checkpoint_policies.save_only_these_names("jattn")
    kernels, expected = training_step(None)
    assert kernels == 3  # forward, forward again, and backward
    for settings in ({}, {"sow_statistics": True}):
        kernels, gradients = training_step(named, **settings)
        assert kernels == 2
        jax.tree.map(oracle.assert_close, gradients, expected)
