"""The first-call check, and what runs when it fails."""
