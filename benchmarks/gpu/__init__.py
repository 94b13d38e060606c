"""Checks and timings on one GPU, in one offline command. docs/performance.md has the method."""
