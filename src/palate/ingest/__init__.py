"""Tables to ratings: file discovery, column mapping and side information."""
