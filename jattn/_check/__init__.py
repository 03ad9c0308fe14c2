"""The parts of `python -m jattn`: cases, the worker that measures them, and its supervisor."""
