"""The Django project has settings of its own, so tests/django/test_example.py runs its tests."""

collect_ignore = ["django_shop"]
