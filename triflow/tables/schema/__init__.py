"""What each column of a frame is, and its cells as numbers."""
