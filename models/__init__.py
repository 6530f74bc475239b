"""Models for the demo, the tests and the benchmarks. They are built by code; no weights are stored."""
