"""`trl-zvp check`: try a recipe on this machine before training with it."""
