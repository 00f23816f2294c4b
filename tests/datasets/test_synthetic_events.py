"""The simulated log has the structure that its parameters plant."""

import polars as pl

import palate


def compute_top_share(frame, group):
    """Return the share of the rows that hold their group's most frequent item."""
    return frame.group_by(group, "item").len().group_by(group).agg(pl.max("len"))["len"].sum() / len(frame)


def simulate_frame(**shares):
    log = palate.simulate_events(100, 200, 20_000, **{"order": 0, "trend": 0, "repeats": 0} | shares)
    month = (pl.col("time") - pl.min("time")) // (365 * 86_400 // 12)
    return log.to_frame().with_columns(previous=pl.col("item").shift(), month=month)


def test_order_trend_and_repeats_are_planted():
    baseline = simulate_frame()
    for parameter, group in (("order", "previous"), ("trend", "month"), ("repeats", "user")):
        planted = simulate_frame(**{parameter: 0.9})
        assert compute_top_share(planted, group) > 2 * compute_top_share(baseline, group)


def test_simulated_log_is_seeded_and_complete():
    log = palate.simulate_events(20, 30, 500, seed=1)
    frame = log.to_frame()
    assert frame.equals(palate.simulate_events(20, 30, 500, seed=1).to_frame())
    assert (len(frame), frame.columns) == (500, ["user", "item", "time", "session", "event"])
    assert frame["session"].n_unique() == frame.select("user", "session").n_unique()
    assert log.catalogue.columns == ["title", "category", "brand", "price"]
