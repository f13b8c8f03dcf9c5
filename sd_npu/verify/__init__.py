"""The first-call check, and the ladder that a path steps down when it fails."""
