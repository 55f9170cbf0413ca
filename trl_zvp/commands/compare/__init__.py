"""`trl-zvp compare`: train several methods on the same seeds and budget, and say which is better."""
