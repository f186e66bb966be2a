"""The trial of a Django project, and that project's only app."""
