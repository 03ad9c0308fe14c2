"""Train a small Transformer built on jattn: `python -m train --help`.

This is a command and an example to copy from, not a library: its Python names may change.
Start reading at minimal.py, then model.py, steps.py, tasks.py and loop.py.

The folder has no __init__.py, because with one it would hide a user's own train/ folder.
"""

import sys

from jattn_train import main

sys.exit(main())
