"""What the backend tells its user, and how it checks itself."""
