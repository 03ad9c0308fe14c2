"""Which tiles a call reads, and where their keys lie."""
