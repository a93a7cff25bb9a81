"""The graph smoothness loss, its graph and its classifier."""
