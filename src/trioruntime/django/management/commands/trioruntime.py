"""`manage.py trioruntime`, which passes its options on to `trioruntime run`."""

from typing import Any

import click
from django.core.management.base import BaseCommand, CommandParser

from ....cli import main

RUN = main.commands["run"]
OPTIONS = {str(each.name): each for each in RUN.params if isinstance(each, click.Option)}


class Command(BaseCommand):
    help = "Send and run the tasks of django.tasks, until SIGTERM or Ctrl-C."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "target",
            nargs="?",
            default="trioruntime.django:create_app",
            metavar="MODULE:APP",
            help="An App to run in place of the tasks' own.",
        )
        for name, option in OPTIONS.items():
            form: dict[str, Any] = {"action": "store_true"}
            if not option.is_flag:
                form = {"metavar": option.make_metavar(click.Context(RUN)).strip("[]")}
            parser.add_argument(*option.opts, dest=name, help=option.help, **form)

    def handle(self, *args: Any, **options: Any) -> None:
        arguments = [options["target"]]
        for name, option in OPTIONS.items():
            flag, value = option.opts[0], options[name]
            if value is not None and value is not False:
                arguments += [flag] if option.is_flag else [flag, str(value)]
        RUN.main(arguments, prog_name="manage.py trioruntime")
