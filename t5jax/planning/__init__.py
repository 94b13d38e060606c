"""The cost of a run: estimated for any hardware, or measured on the current devices."""
