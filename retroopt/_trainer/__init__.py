"""The parts of the trainer for Transformers."""
