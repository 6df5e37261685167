"""Videos and pictures of a trained model."""
