"""What watches a run from outside the loss."""
