import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.problems import Problem


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3},
        {"mask": "causal", "q_offset": 0},
        {"mask": ("&", ("window", 4, 1), "padding"), "bias": (0, 1, 1, 1)},
        {"mask": "causal", "q_len": 530, "k_len": 610, "q_offset": 80, "batch": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["reference", "tiled", "auto"])
def test_outputs_and_gradients_match_pytorch(backend, options):
    problem = Problem(**options)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in problem.arrays.items()}
    allowed = torch.tensor(np.broadcast_to(problem.allowed, problem.shape))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(tensors[name] for name in "qkv"),
        attn_mask=torch.where(allowed, tensors.get("bias", 0.0), -torch.inf),
        scale=problem.scale,
        enable_gqa=True,
    )
    expected.backward(torch.tensor(problem.cotangent))
    output, gradients = problem.solve(backend=backend)
    oracle.assert_close(output, expected.detach().numpy())
    for name, gradient in gradients.items():
        oracle.assert_close(gradient, tensors[name].grad.numpy(), name=name)
