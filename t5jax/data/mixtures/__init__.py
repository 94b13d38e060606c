"""Mixtures of tasks, and their sampling rates."""
