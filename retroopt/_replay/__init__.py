"""Run a closure on other weights, and leave no trace."""
