"""The commands that run a recipe."""
