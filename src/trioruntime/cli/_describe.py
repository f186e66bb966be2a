"""`trioruntime describe`: the command."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import click

from .. import ConfigError
from .._core.component import describe_stop
from ._exit import SetupError
from ._local import parse_redrive, redrive_option
from ._target import load
from ._text import escaped

KMS_KEY = r"([\w.-]+=)?(arn:[\w-]+:kms:[\w-]+:\d{12}:)?((key|alias)/[\w/-]+|[\w-]+)"


def _matching(flag: str, metavar: str, pattern: str, text: str, **more: Any) -> Callable[..., Any]:
    """Return an option whose values must match *pattern*. A refused one is not quoted."""

    def check(context: click.Context, option: click.Parameter, given: Any) -> Any:
        values = given if option.multiple else [] if given is None else [given]
        if not all(re.fullmatch(pattern, each, re.ASCII) for each in values):
            raise click.BadParameter(f"expected {metavar}. {text}")
        return given

    return click.option(flag, metavar=metavar, callback=check, help=text, **more)


@click.command(short_help="Show what an App needs, and its least IAM policy.")
@click.argument("target", metavar="MODULE:APP")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "mermaid", "iam"]),
    default="text",
    help="Everything for people (the default) or as JSON, a flowchart, or only the policy.",
)
@_matching("--account", "ID", r"\d{12}", "The 12 digits of the service's account.")
@_matching("--region", "NAME", r"[a-z]+(-[a-z]+)+-\d+", "Its region, such as eu-west-1.")
@redrive_option
@_matching(
    "--kms-key",
    "[NAME=]KEY",
    KMS_KEY,
    "The ID, alias or ARN of the key of a queue, topic or bucket, or of all; repeatable.",
    multiple=True,
)
@click.option(
    "--sends-to",
    metavar="QUEUE",
    multiple=True,
    help="A queue that other code sends to, such as a BlockingPublisher; repeatable.",
)
@_matching(
    "--ecs-cluster", "NAME", r"[\w-]+", "For TaskProtection, the cluster's name.", multiple=True
)
@_matching(
    "--rds-id", "ID", r"[\w-]+", "For rds_iam, the resource ID, such as db-ABC123.", multiple=True
)
def describe(
    *,
    target: str,
    form: str,
    account: str | None,
    region: str | None,
    redrive: Sequence[str],
    kms_key: Sequence[str],
    sends_to: Sequence[str],
    ecs_cluster: Sequence[str],
    rds_id: Sequence[str],
) -> None:
    """Show the members of an App, what each reads and writes, its stop and its least IAM policy.

    It imports MODULE as `run` does, but opens nothing and calls nothing. Its notes say what it
    cannot know, and which option supplies that. With iam they go to standard error.
    """
    from ._description import Facts, describe_app
    from ._iam import Deployment, least_policy, policy_text
    from ._mermaid import flowchart
    from ._report import as_json, as_text

    facts = Facts(
        redrive={queue: each.target for queue, each in parse_redrive(redrive).items()},
        kms_keys={name: key for name, _, key in (each.rpartition("=") for each in kms_key)},
        sends_to=sends_to,
    )
    if len(facts.kms_keys) < len(set(kms_key)):
        raise SetupError("--kms-key: give each key a NAME of its own; only one may have none")
    where = Deployment(account=account, region=region, ecs_clusters=ecs_cluster, rds_ids=rds_id)
    # What the user's code prints must not end up in the document.
    with redirect_stdout(sys.stderr):
        root = load(target)
        try:
            stop, seconds = describe_stop(root)
            found = describe_app(root, facts)
        except ConfigError as error:
            raise SetupError(escaped(str(error))) from None
    policy, wildcards = least_policy(found.needs, where)
    notes = [*wildcards, *found.notes]
    if form == "text":
        click.echo(as_text(found, stop, policy, notes))
    elif form == "json":
        click.echo(as_json(found, seconds, policy, notes))
    elif form == "mermaid":
        click.echo(flowchart(found))
    else:
        click.echo(policy_text(policy))
        for note in notes:
            click.echo(f"Note: {escaped(note)}", err=True)
