"""CPU kernels, and the thread and Ray executors that run them."""
