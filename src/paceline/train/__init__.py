"""Training: the Trainer that any script can use, and the run that `paceline train` builds on it."""
