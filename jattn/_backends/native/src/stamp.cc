// The build names this symbol after a digest of these sources, and library.py looks for it.
extern "C" __attribute__((visibility("default"))) void JATTN_STAMP() {}
