"""Find wrong labels from the outputs of a training run."""
