"""Self-contained HTML pages: shared building blocks, and the report that compares runs."""
