"""Item-item model: EASE on the head items, and a random walk for the tail."""
