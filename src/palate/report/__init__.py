"""The HTML report: summary tables, their charts and one self-contained page."""
