"""The page and the figures take PyTorch's tensors as a model returns them."""

import numpy as np
import pytest
import torch

from jattn import plot


@pytest.fixture(params=[torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def weights(request):
    scores = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return scores.softmax(-1).to(request.param)


def as_numpy(weights):
    return np.array(weights.tolist(), "f8" if weights.dtype == torch.float64 else "f4")


def test_explore(weights):
    page = plot.explore((weights, weights), keys=torch.arange(7, 12))
    expected = plot.explore([as_numpy(weights)] * 2, keys=range(7, 12))
    assert page._repr_html_() == expected._repr_html_()


def test_heads(weights):
    mask = torch.ones(4, 5, dtype=torch.bool).tril()
    drawn = plot.heads(weights, mask=mask, example=1).axes[2].images[0].get_array()
    np.testing.assert_allclose(drawn.filled(0), np.tril(as_numpy(weights)[1, 2]), 1e-6)
