"""Rebuild the tables and figures in ``docs`` from ``benchmarks/results``."""
