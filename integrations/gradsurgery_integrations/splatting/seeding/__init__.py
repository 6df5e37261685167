"""Starting Gaussians for what structure from motion leaves without points."""
