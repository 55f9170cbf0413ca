"""Which prompts are rolled out, and which groups are trained on. No TRL."""
