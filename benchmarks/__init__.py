"""Measurements of Cornu; docs/benchmarks.md has their commands and results."""
