"""The Gibbs sampler for Bayesian matrix factorization. It works on index arrays, without external ids.

A side is the users or the items, and a row is one user or one item. Ratings are standardized throughout.
"""
