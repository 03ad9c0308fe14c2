"""Train a small Transformer built on jattn: `python -m train --help`.

This is a command and an example to copy from, not a library: its Python names may change.
Start reading at minimal.py, then model.py, steps.py, tasks.py and loop.py.
"""
