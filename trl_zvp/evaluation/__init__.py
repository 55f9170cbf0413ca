"""Sample a model and score it, without training."""
