"""What each device is and what it can do."""
