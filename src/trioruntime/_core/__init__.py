"""The lifecycle: states, hosting, supervision, signals, health and observations."""
