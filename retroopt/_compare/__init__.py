"""Paired comparisons of arms on a user's own training function."""
