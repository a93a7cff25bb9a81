"""The terms that compare an output with its past."""
