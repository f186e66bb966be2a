"""The lifecycle: states, running hooks, supervision, signals, health and observations."""
