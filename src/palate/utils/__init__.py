"""Domain-independent helpers: validation, atomic files, threads, sparse matrices, JIT and SIMD."""
