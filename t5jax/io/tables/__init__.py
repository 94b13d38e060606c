"""Delimited and JSON-lines files as tables: dialect, header and column selection."""
