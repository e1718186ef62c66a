"""Session history."""
