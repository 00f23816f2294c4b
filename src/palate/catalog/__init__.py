"""Title search, and matching of a user's exported ratings to items."""
