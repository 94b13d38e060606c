"""Objectives convert records to examples: the registered pretraining ones, and `supervised`."""
