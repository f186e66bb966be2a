"""An order service: HTTP in front, a queue in the middle, a database behind."""
