"""Our pytrees as arguments and results of a program that `jax.export` saves."""

import json
import numbers
from typing import Any

import jax


def register_for_export(*types: type, prefix: str = "jattn") -> None:
    """Their static fields may hold numbers, strings, None and tuples of those.

    A saved program names a type `prefix.ClassName`, so a class may move but must keep its name.
    """
    for each in types:
        jax.export.register_pytree_node_serialization(
            each,
            serialized_name=f"{prefix}.{each.__name__}",
            serialize_auxdata=lambda fields: json.dumps(fields, default=_as_int).encode(),
            deserialize_auxdata=lambda data: _with_tuples(json.loads(data)),
        )


def _as_int(field: Any) -> int:
    if not isinstance(field, numbers.Integral):
        raise TypeError(
            "A Python function, as in from_fn, cannot be saved among the arguments or results of "
            "an exported program. Call from_fn inside the exported function, and pass its arrays."
        )
    return int(field)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
