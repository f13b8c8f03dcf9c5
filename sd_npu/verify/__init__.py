"""The first-call check, and the fallback chain that a path falls back when it fails."""
