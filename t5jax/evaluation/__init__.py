"""Evaluation of models and prediction files on tasks, and reporting of the results."""
