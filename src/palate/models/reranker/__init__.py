"""The learned two-stage ranker. It takes arrays, and knows no external ids.

Stage one retrieves candidates from a pruned item-item graph and from item trends. Stage two, a small neural
network, scores each candidate from the signals of stage one. The network learns from events that are held out
of the training data, so it finds which signals matter, in place of tuning.
"""
