"""The order of records: shuffling in bounded memory, and resumable positions."""
