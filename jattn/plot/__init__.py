"""Pictures of attention: a page to explore, and matplotlib figures to save or to show inline."""

import importlib.util

from jattn.plot._explore import explore

__all__ = ["explore", "heads", "mask", "steps"]

if importlib.util.find_spec("matplotlib"):
    from jattn.plot._masks import mask
    from jattn.plot._weights import heads, steps
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(
                f"jattn.plot.{name} needs matplotlib. Install jattn's extra: "
                "pip install 'jattn[plot]'"
            )
        raise AttributeError(f"module 'jattn.plot' has no attribute {name!r}")
