"""Check the library on an accelerator, and time it there."""
