"""Formatting of counts and values for messages, and of summaries for notebooks."""

from collections.abc import Mapping
from html import escape


def format_html_table(title: str, fields: Mapping[str, object]) -> str:
    rows = "".join(
        f'<tr><th style="text-align:left">{escape(name)}</th>'
        f'<td style="text-align:left">{escape(str(value))}</td></tr>'
        for name, value in fields.items()
    )
    return f"<table><caption><b>{escape(title)}</b></caption>{rows}</table>"


def format_count(count: int, noun: str) -> str:
    """Return `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def truncate_repr(value: object) -> str:
    """Return `value` as quoted text, truncated to 40 characters."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "…")
