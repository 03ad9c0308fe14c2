"""The conformance cases of ONNX's LinearAttention."""

import importlib

import numpy as np
import pytest
from onnx import helper

import jattn
from tests.support.linear import assert_close


def onnx_cases():
    """Importing their module makes them. ONNX's own collector would make every operator's."""
    importlib.import_module("onnx.backend.test.case.node.linear_attention")
    made = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [x for x in made if [n.op_type for n in x.model.graph.node] == ["LinearAttention"]]


CASES = onnx_cases()


def test_the_cases_were_found():
    assert len(CASES) >= 14


@pytest.mark.parametrize("backend", ["auto", "tiled"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnx_case(case, backend):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    named = dict(zip(filter(None, node.input), inputs, strict=True))
    q, k, v, state, decay, beta = (named.get(name) for name in [*node.input, "", "", ""][:6])
    v_heads = attributes.get("v_num_heads") or attributes["kv_num_heads"]

    def heads(x, count):
        return None if x is None else np.stack(np.split(x, count, -1), 1)

    def run(end):
        return jattn.linear_attention(
            heads(q, attributes["q_num_heads"]),
            heads(k, attributes["kv_num_heads"]),
            heads(v, v_heads),
            log_decay=heads(decay, v_heads),
            beta=None if beta is None else beta.swapaxes(1, 2),
            state=state,
            mask=jattn.masks.lengths(end),
            scale=attributes.get("scale") or None,
            backend=backend,
            return_state=True,
        )

    (output, last), tolerance = run(q.shape[1]), 2e-3 if q.dtype == np.float16 else 2e-5
    assert_close(output.swapaxes(1, 2).reshape(outputs[0].shape), outputs[0], tolerance)
    assert_close(last, outputs[1], tolerance)
    for token, expected in enumerate(outputs[2].swapaxes(0, 1) if outputs[2:] else ()):
        assert_close(run(token + 1)[1], expected, tolerance)
