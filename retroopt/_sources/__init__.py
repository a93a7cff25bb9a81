"""Where the past comes from: a snapshot of the weights, or a memory of outputs."""
