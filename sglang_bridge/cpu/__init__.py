"""Plain torch in place of SGLang's AMX-only CPU kernels, so that EAGLE3 runs on any x86-64 host."""
