"""What the pass `elementwise` needs to know of a whole graph."""
