"""What each process of the trial runs. Each sends to *started* once it is ready."""

import os

import django
import trio
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from gunicorn.app.base import BaseApplication
from sqlalchemy import make_url

from ..replica import RECEIPTS, prepare_process


def set_django_up(environment, log, url, is_control):
    prepare_process(environment, log)
    url = make_url(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": url.host,
        "PORT": url.port,
        "USER": url.username,
        "PASSWORD": url.password,
        "NAME": url.database,
        "CONN_MAX_AGE": None,
    }
    tasks = {
        "BACKEND": "trioruntime.django.TaskBackend",
        "OPTIONS": {"queues": {"default": RECEIPTS}},
    }
    settings.configure(
        DATABASES={"default": database},
        INSTALLED_APPS=["trioruntime.django", __package__],
        IS_CONTROL=is_control,
        ROOT_URLCONF=f"{__package__}.service",
        TASKS={"default": tasks},
    )
    django.setup()


def migrate(options, started):
    set_django_up(*options)
    call_command("migrate", verbosity=0)
    started.send(None)


def web(options, listener, started):
    # The trial kills gunicorn's master and its worker together, as a group.
    os.setpgid(0, 0)
    set_django_up(*options)
    from . import service  # noqa: F401

    class Gunicorn(BaseApplication):
        def load_config(self):
            self.cfg.set("bind", f"fd://{listener.fileno()}")
            self.cfg.set("loglevel", "warning")
            self.cfg.set("control_socket_disable", True)
            self.cfg.set("post_worker_init", lambda worker: started.send(None))

        def load(self):
            return get_wsgi_application()

    Gunicorn().run()


def worker(options, started):
    set_django_up(*options)
    from .service import create_worker

    async def serve():
        async with create_worker().running():
            started.send(None)
            await trio.sleep_forever()

    trio.run(serve)
