"""Values, their facts and dimensions, and walks over a graph."""
