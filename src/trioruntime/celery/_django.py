"""Fits Celery's care of Django's connections to threads and to our transactions."""

from typing import Any

from celery.fixups.django import DjangoFixup, DjangoWorkerFixup  # type: ignore[attr-defined]


class ThreadFixup(DjangoWorkerFixup):  # type: ignore[misc]
    """Closes the thread's connections before and after each task, as on Celery's worker."""

    def close_database(self, **kwargs: Any) -> None:
        from django.db import connections

        # A transaction around the task, such as an inbox's, would not survive that.
        if not any(each.in_atomic_block for each in connections.all(initialized_only=True)):
            super().close_database(**kwargs)

    def on_worker_process_init(self, **kwargs: Any) -> None:
        # Celery's method is for a forked process. It closes each descriptor twice, and here
        # another thread could have been given that number in between.
        self.close_database()


def fit_django_fixup(app: Any) -> None:
    """Call this before `worker_init` is sent. It does nothing to an app without Django."""
    for fixup in app._fixups:
        if isinstance(fixup, DjangoFixup):
            fixup.worker_fixup = ThreadFixup(app)  # type: ignore[misc]
