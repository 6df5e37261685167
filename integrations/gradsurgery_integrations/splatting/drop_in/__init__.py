"""What helps in our own trainer, as a few lines for the trainers of others."""
