"""The two sources of the past: a snapshot of the weights, and a memory of the outputs."""
