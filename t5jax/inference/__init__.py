"""Generation, scoring and embedding with a trained model."""
