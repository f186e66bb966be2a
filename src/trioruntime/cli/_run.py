"""`trioruntime run`: the command."""

import os
from contextlib import ExitStack

import click

from .._core.runner import GRACE_PERIOD_VARIABLE, MIN_GRACE_PERIOD
from ._endpoint import environment, point_boto3_at, serving_in_thread
from ._local import DEFAULT_PORT, LISTEN_PORTS
from ._logs import logging_around_import
from ._policy_file import create_local_aws, policy_option
from ._serve import serve
from ._target import load

LOG_LEVELS = ["debug", "info", "warning", "error"]


@click.command(
    short_help="Run an App until SIGTERM or Ctrl-C.",
    epilog="Exit status: 0 clean stop, 2 bad setting or target, 3 failed start, "
    "4 failed component, 5 stuck shutdown, 6 other shutdown error.",
)
@click.argument("target", metavar="MODULE:APP")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="Lines for people (the default), or one JSON object a line.",
)
@click.option(
    "--log-level",
    type=click.Choice(LOG_LEVELS, case_sensitive=False),
    help="The least that is logged; info by default.",
)
@click.option(
    "--grace-period",
    type=click.FloatRange(min=MIN_GRACE_PERIOD),
    metavar="SECONDS",
    help="What the platform allows between SIGTERM and SIGKILL. The process ends a second before "
    f"that. It overrides {GRACE_PERIOD_VARIABLE} and the App's grace_period. The default is 30.",
)
@click.option("--local", is_flag=True, help="Use an embedded AWS that makes queues on demand.")
@click.option(
    "--port", type=LISTEN_PORTS, help=f"For --local: {DEFAULT_PORT} by default, 0 for any."
)
@policy_option
def run(
    target: str,
    log_format: str | None,
    log_level: str | None,
    grace_period: float | None,
    local: bool,
    port: int | None,
    policy: str | None,
) -> None:
    """Run an App, or any component, until SIGTERM or Ctrl-C. A second signal ends the drain.

    APP is a component in MODULE, or a plain function that takes no arguments and returns one.
    MODULE is looked for in the working directory first. If DJANGO_SETTINGS_MODULE is set,
    django.setup() is called before the import.
    """
    if port is not None and not local:
        raise click.UsageError("--port is the port of --local; give both or neither")
    if policy is not None and not local:
        raise click.UsageError("--policy is enforced by --local; give both or neither")
    if grace_period is not None:
        os.environ[GRACE_PERIOD_VARIABLE] = str(grace_period)
    with ExitStack() as stack:
        with logging_around_import(log_format, log_level):
            if local:
                aws = create_local_aws(policy)
                port = DEFAULT_PORT if port is None else port
                url = stack.enter_context(serving_in_thread(aws, port))
                stack.enter_context(aws.standing_in(url))
                point_boto3_at(environment(url))
                click.echo(f"Local AWS at {url}")
            root = load(target)
        if local:
            from ._provision import provision

            provision(root, url)
        status = serve(root)
    raise SystemExit(status)
