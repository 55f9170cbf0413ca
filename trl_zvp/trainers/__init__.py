"""The trainers: the only code that touches TRL's private methods."""
