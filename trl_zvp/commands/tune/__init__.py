"""`trl-zvp tune`: turn a recipe and some hours into the best model, and say whether it learned."""
