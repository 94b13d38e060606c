"""Metrics, as pure functions of targets and predictions, on a scale of 0 to 100.

The metric libraries are slow to import, so each is imported by the function that uses it.
"""
