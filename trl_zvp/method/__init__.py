"""What the rewards of a group mean, and the advantages that follow. No TRL."""
