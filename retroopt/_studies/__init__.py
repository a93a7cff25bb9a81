"""The built-in studies behind ``python -m retroopt``."""
