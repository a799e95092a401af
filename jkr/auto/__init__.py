"""`fit` and `predict`: the two papers joined, with no settings."""
