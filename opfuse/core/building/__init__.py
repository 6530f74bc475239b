"""Making new nodes and weights."""
