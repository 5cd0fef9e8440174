"""The networks, and the seam that a user's own fits."""
