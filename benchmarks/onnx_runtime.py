"""One of ONNX Runtime's own operators, ready to run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_DOMAIN = "com.microsoft"


def operator(
    name: str,
    inputs: dict[str, np.ndarray],
    slots: Sequence[str],
    outputs: Sequence[str],
    **attributes: Any,
) -> Callable[[], list[np.ndarray]]:
    """`slots` names the input in each of the operator's places, or is empty where there is none."""
    import onnxruntime
    from onnx import TensorProto, helper

    given = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in inputs.items()
    ]
    results = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in outputs]
    node = helper.make_node(name, slots, outputs, domain=_DOMAIN, **attributes)
    model = helper.make_model(
        helper.make_graph([node], name, given, results),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)],
        ir_version=9,
    )
    options = onnxruntime.SessionOptions()
    # Or its threads would go on spinning in the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)
