"""The C++ kernel for CPUs. `backend.py` says what it takes, and src/kernel.h lists the C++."""
