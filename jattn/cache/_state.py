"""A cache's arrays and settings, and how a change to them is compiled."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.sharding.shards import on_mesh_of, type_spec
from jattn.cache._rows import count_from

SETTINGS = ("window", "keep", "max_tokens", "pool_heads")
STORED = ("k", "v", "k_scale", "v_scale")  # these have an entry for each slot, and lie in storage


class State:
    """The pytree under `KVCache`. A field that a cache lacks reads as None, and is no leaf.

    Users' checkpoints and shardings are matched against the leaves, so each kind keeps its own.
    """

    k: Array
    v: Array
    lengths: Array
    overflowed: Array
    window: int | None = None
    keep: int = 0
    max_tokens: int | None = None  # a paged cache's capacity
    page_table: Any = None
    positions: Any = None
    oldest: Any = None  # see Rolling, in _slots.py
    pool_heads: int | None = None  # see with_pool_guard, in _storage.py
    pool_guard: Any = None
    layer: Any = None  # see of_layer

    def __init__(
        self, k: Any, v: Any, lengths: Any, overflowed: Any, window: int | None, *, keep: int = 0,
        **more: Any,
    ) -> None:  # fmt: skip
        fields = {"k": k, "v": v, "lengths": lengths, "overflowed": overflowed}
        vars(self).update(_present(fields | more | {"window": window, "keep": keep}))

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._unflatten, _flatten)

    def __getattr__(self, name: str) -> Any:
        if name == "v":  # where the keys are the values too. Orbax refuses an empty leaf.
            return self.k[..., :0]
        raise AttributeError(f"This cache has no {name!r}.")

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            raise AttributeError(f"A cache cannot change in place. Use cache.replace({name}=...).")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in vars(self).items())})"

    def replace(self, **updates: Any) -> Self:
        """A cache with these fields changed."""
        if unknown := [x for x in updates if x not in vars(self) | State.__annotations__]:
            raise TypeError(f"This cache has no field {unknown[0]!r}.")
        return self._of(vars(self) | updates)

    @property
    def capacity(self) -> int:
        return self.k.shape[-2] if self.max_tokens is None else self.max_tokens

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> Self:
        cache = object.__new__(cls)
        vars(cache).update(_present(fields))
        return cache

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        cache = object.__new__(cls)
        cache.__dict__.update(zip(static[0] + SETTINGS, (*leaves, *static[1]), strict=True))
        return cache


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in fields.items() if x is not None}


def _flatten(cache: State) -> tuple[Any, tuple[Any, ...]]:
    """This and `_unflatten` run at every step, so they do little."""
    found = cache.__dict__.copy()
    settings = tuple(map(found.pop, SETTINGS, (None, 0, None, None)))
    return found.values(), (tuple(found), settings)


def _flatten_with_keys(cache: State) -> tuple[Any, tuple[Any, ...]]:
    leaves, static = _flatten(cache)
    return list(zip(map(jax.tree_util.GetAttrKey, static[0]), leaves, strict=True)), static


def arrays(cache: State) -> dict[str, Any]:
    return {name: x for name, x in vars(cache).items() if name not in SETTINGS}


def stored(cache: State) -> dict[str, Array]:
    return {name: x for name, x in vars(cache).items() if name in STORED}


def by_example(cache: State) -> dict[str, Array]:
    """The small arrays, which start with the batch's axes in any storage."""
    others = (*STORED, "pool_guard", "layer")
    return {name: x for name, x in arrays(cache).items() if name not in others}


def calibration(cache: State) -> dict[str, Array]:
    """The small arrays that belong to the codec, [*batch, kv_heads, ...]."""
    return {name: x for name, x in by_example(cache).items() if name not in State.__annotations__}


def head_axis(cache: State) -> int:
    """In each stored array."""
    return cache.k.ndim - (3 if cache.page_table is None else 4)


def sizes(cache: State) -> tuple[int, int, int]:
    """(num_kv_heads, d_k, d_v)"""
    d_v = cache.v.shape[-1] if "v" in vars(cache) else 0
    return cache.k.shape[head_axis(cache)], cache.k.shape[-1], d_v


def all_slots(cache: State) -> Array:
    """[*batch, capacity]: 0, 1, 2 and so on for each example."""
    return count_from(jnp.zeros_like(cache.lengths), cache.capacity)


def of_layer(stack: State, layer: Array | None) -> State:
    """One layer's cache. Taking its stored arrays out would copy them, so they stay stacked."""
    if layer is None:
        return stack
    layer = jnp.clip(layer, 0, len(stack.lengths) - 1)
    own = {name: jnp.asarray(x).at[layer].get(mode="clip") for name, x in by_example(stack).items()}
    return stack.replace(**own, layer=layer)


def with_layer(stack: State, cache: State) -> State:
    """The reverse of `of_layer`."""
    if cache.layer is None:
        return cache

    def put(x: Array, own: Array) -> Array:
        if (sharding := jax.typeof(own).sharding).mesh.explicit_axes:
            x = jax.reshard(x, sharding.update(spec=jax.P(None, *sharding.spec)))
        return lax.dynamic_update_index_in_dim(x, own, cache.layer, 0)

    return stack.replace(**stored(cache), **jax.tree.map(put, by_example(stack), by_example(cache)))


def split_as(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.P(*type_spec(x)), arrays)


def with_auto_axes(fn: Callable[..., Any], specs: Any, *args: Any) -> Any:
    """`fn(*args)`. On an explicit mesh XLA shards it, and its result is split by `specs`."""
    if not any(any(type_spec(x)) for x in jax.tree.leaves(args)):
        return fn(*args)
    with on_mesh_of(args):
        return jax.sharding.auto_axes(fn, out_sharding=specs)(*args)


def edit(fn: Callable[..., State]) -> Callable[..., Any]:
    """Compile a function from a cache to a cache. The arrays that it leaves are not copied."""

    def changes(cache: State, *args: Any, **static: Any) -> dict[str, Array | None]:
        def run(cache: State, *args: Any) -> dict[str, Array | None]:
            old, new = arrays(cache), arrays(fn(cache, *args, **static))
            return {name: None if new[name] is x else new[name] for name, x in old.items()}

        return with_auto_axes(run, split_as(arrays(cache)), cache, *args)

    changes.__name__ = fn.__name__
    compiled = jax.jit(changes, static_argnames=("capacity", "grid"))

    @functools.wraps(fn)
    def apply(cache: State, *args: Any, **static: Any) -> State:
        return cache.replace(**_present(compiled(cache, *args, **static)))

    return apply
