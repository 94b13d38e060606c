"""Sources of records: text corpora, tables of pairs, parallel text and TFDS."""
