"""Loaders. Each reads from a folder that the user names, and downloads what is missing."""
