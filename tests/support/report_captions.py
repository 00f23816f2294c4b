"""Helpers that check a report's computed sentences."""

import re


def get_caption(study, name):
    return next(
        item.caption for section in study.sections for item in section.report_items if item.name == name
    )


def assert_states(text, *expected_values):
    """Assert that `text` holds `expected_values` in order, each correctly rounded."""
    numbers = iter(re.findall(r"(−?\d[\d,]*(?:\.(\d+))?)(%?)", text.replace("-", "−")))
    for expected in expected_values:
        assert any(
            abs(float(number.replace(",", "").replace("−", "-")) - expected * (100 if percent else 1))
            <= 0.5001 * 10 ** -len(decimals)
            for number, decimals, percent in numbers
        ), f"{expected} is not in: {text}"
