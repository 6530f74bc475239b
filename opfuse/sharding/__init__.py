"""Vocabulary parallelism: one model per rank, and running them together."""
