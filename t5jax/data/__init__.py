"""The input pipeline: sources, objectives, mixtures, shuffling, packing and exact resume."""
