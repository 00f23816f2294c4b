"""Bayesian matrix factorization. Only its training modules import Numba."""
