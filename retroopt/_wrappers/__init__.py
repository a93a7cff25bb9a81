"""The optimizer wrappers, which join a term to a source of the past."""
