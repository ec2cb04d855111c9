"""A small vector language over llvmlite, the targets, and the linker."""
