// Ends what target_begin.h began.
#if defined(JATTN_TARGET) && defined(__clang__)
JATTN_PRAGMA(clang attribute pop)
#elif defined(JATTN_TARGET)
JATTN_PRAGMA(GCC pop_options)
#endif
