"""User ids as a report shows them. A report is made to be shared, and an id can identify a person."""

import numpy as np
import polars as pl

from palate.data.id_map import try_cast_ids_to_integer
from palate.data.interactions import Interactions

# Longer integers may be phone, card or national identity numbers.
_MAX_DISPLAYED_ID = 9_999_999


def needs_pseudonyms(data: Interactions) -> bool:
    """Return False only if every user id is an integer of at most seven digits."""
    integer_ids = try_cast_ids_to_integer(data.users.external_ids)
    return integer_ids is None or not integer_ids.is_between(-_MAX_DISPLAYED_ID, _MAX_DISPLAYED_ID).all()


def describe_user_labels(data: Interactions) -> str:
    """Return a sentence on pseudonyms, or nothing if ids are shown."""
    if not needs_pseudonyms(data):
        return ""
    return "User ids are replaced by pseudonyms, numbered from the most active user."


def make_user_labels(data: Interactions) -> pl.Series:
    """Return the id or pseudonym of each user index.

    Pseudonyms run from `U1` by descending row count. Unlike a hash, they cannot be computed from an id.
    """
    if not needs_pseudonyms(data):
        return data.users.external_ids
    ranks = pl.Series(data.user_counts.astype(np.int64)).rank("ordinal", descending=True)
    return ("U" + ranks.cast(pl.String)).alias("user")


def make_pseudonym_table(data: Interactions) -> pl.DataFrame | None:
    """Return the `user` id behind each `pseudonym`, or None if ids are shown as they are."""
    if not needs_pseudonyms(data):
        return None
    return pl.DataFrame({"pseudonym": make_user_labels(data), "user": data.users.external_ids})
