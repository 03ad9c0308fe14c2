"""Starts the `train` command, even where the user has a train.py or a train/ of their own."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def main() -> int:
    spec = importlib.machinery.ModuleSpec("train", loader=None)
    spec.submodule_search_locations = [str(Path(__file__).with_name("train"))]
    sys.modules["train"] = importlib.util.module_from_spec(spec)
    from train import cli

    return cli.main()
