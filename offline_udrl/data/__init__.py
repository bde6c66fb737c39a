"""The validated store of episodes, its commands, and how training samples from it."""
