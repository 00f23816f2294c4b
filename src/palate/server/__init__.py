"""A JSON API and a web page over one `Model`. Running them needs the `serve` extra."""

from palate.server.runner import serve

__all__ = ["serve"]
