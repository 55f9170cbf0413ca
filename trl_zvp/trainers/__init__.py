"""The trainer and its presets."""
