"""Pictures of attention. Each function returns a matplotlib `Figure`, to save or to show inline."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError(
        "jattn.plot needs matplotlib. Install jattn's extra: pip install 'jattn[plot]'"
    )

from jattn.plot._masks import mask
from jattn.plot._weights import heads, steps

__all__ = ["heads", "mask", "steps"]
