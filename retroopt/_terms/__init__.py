"""The terms: pure functions of outputs, with no state and no knowledge of optimizers."""
