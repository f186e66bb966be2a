"""`trioruntime run`: the command."""

import os
from contextlib import ExitStack, suppress

import click
import trio

from .. import ConfigError
from .._core.cpus import usable_cpus
from .._core.runner import GRACE_PERIOD_VARIABLE, MIN_GRACE_PERIOD
from ._endpoint import environment, point_boto3_at, serving_in_thread
from ._exit import SetupError
from ._local import DEFAULT_PORT, LISTEN_PORTS
from ._logs import logging_around_import
from ._policy_file import create_local_aws, policy_option
from ._serve import serve
from ._target import load
from ._workers.launch import Launch

LOG_LEVELS = ["debug", "info", "warning", "error"]

MAX_WORKERS = 256


def _count_workers(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if text == "auto":
        return min(usable_cpus(), MAX_WORKERS)
    with suppress(ValueError):
        if 1 <= int(text) <= MAX_WORKERS:
            return int(text)
    raise click.BadParameter(f"give a number from 1 to {MAX_WORKERS}, or auto; got {text!r}")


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
@click.option(
    "--workers",
    metavar="N|auto",
    callback=_count_workers,
    help="Run the App in N processes, or in one for each CPU that the container may use. They "
    "share its ports, probes and metrics. SIGHUP restarts them one by one.",
)
@click.option("--reload", is_flag=True, help="Restart gracefully when a Python file changes.")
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
    workers: int | None,
    reload: bool,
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
    url = None
    with ExitStack() as stack:
        with logging_around_import(log_format, log_level):
            if local:
                aws = create_local_aws(policy)
                port = DEFAULT_PORT if port is None else port
                url = stack.enter_context(serving_in_thread(aws, port))
                stack.enter_context(aws.standing_in(url))
                point_boto3_at(environment(url))
                click.echo(f"Local AWS at {url}")
            root = None if workers or reload else load(target)
        if root is not None:
            if url:
                from ._provision import provision

                provision(root, url)
            status = serve(root)
        else:
            launch = Launch(
                target=target,
                count=workers or 1,
                log_format=log_format,
                log_level=log_level,
                local_url=url,
            )
            status = _supervise(launch, reloads=reload)
    raise SystemExit(status)


def _supervise(launch: Launch, *, reloads: bool) -> int:
    from ._workers.parent import Parent

    try:
        parent = Parent(launch, reloads=reloads)
    except ConfigError as error:
        raise SetupError(str(error)) from None
    return trio.run(parent.run)
