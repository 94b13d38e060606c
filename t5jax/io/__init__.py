"""Files: local and `gs://` paths, text, JSON, tables and the Hugging Face hub."""
