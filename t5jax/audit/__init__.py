"""Training data extraction, to detect memorised text, after Carlini et al. (2021)."""
