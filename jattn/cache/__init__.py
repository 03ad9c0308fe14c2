"""The keys and values of the tokens so far, for decoding."""

from jattn.cache._cache import Int8Cache as Int8Cache  # released pickles name it here
from jattn.cache._cache import KVCache

__all__ = ["KVCache"]
