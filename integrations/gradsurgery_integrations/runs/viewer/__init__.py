"""The viewer: viser draws the cameras and the controls, and the trainer's renderer the model."""
