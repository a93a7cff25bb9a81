"""Benchmarks of retroopt. They run from a clone, and are not part of the package."""
