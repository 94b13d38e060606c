"""Builds C4 and mC4 from Common Crawl. Every module except `config` needs the `clean` extra."""
