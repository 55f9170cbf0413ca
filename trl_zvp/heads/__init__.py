"""The tuned path from tokens to log-probabilities and entropy. docs/performance.md describes it."""
