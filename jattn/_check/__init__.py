"""The parts of `python -m jattn`: the cases, the worker that runs them, and its supervisor."""
