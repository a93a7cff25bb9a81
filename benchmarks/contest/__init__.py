"""The wrappers against a tuned baseline and the cheap tricks that users already know."""
