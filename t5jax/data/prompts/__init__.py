"""Input and target text: prefixes, literal special tokens, truncation and label sets."""
