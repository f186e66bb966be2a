"""The migrations that make the tables."""
