"""The trial of shared limits, with real processes on PostgreSQL."""
