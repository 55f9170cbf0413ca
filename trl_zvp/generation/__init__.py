"""Everything between a prompt's tokens and its response's: savings, batches and engines."""
