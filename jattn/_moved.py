"""Modules of earlier releases, which imports and pickles may still name."""

import importlib
import sys
from types import ModuleType

# Each old module, and the public objects that it defined.
OLD_PATHS = {
    "dispatch": ("attention", "explain", "Explanation"),
    "inputs": ("ProjectedContext",),
    "layer": ("trace",),
    "tracing": ("Trace",),
}


def register(package: ModuleType) -> None:
    for path, names in OLD_PATHS.items():
        module = sys.modules[f"jattn.{path}"] = ModuleType(f"jattn.{path}")
        vars(module).update({name: getattr(package, name) for name in names})
    # Whole, as a pickled mask names its kind.
    sys.modules["jattn.mask_kinds"] = importlib.import_module("jattn.masks._kinds")
