"""Plain torch in place of SGLang's AMX-only CPU kernels, so that drafts run on any x86-64 host."""
