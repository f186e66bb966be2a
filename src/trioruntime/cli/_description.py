"""Gathers what the members of an App say that they need. Nothing is opened or called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .. import App, Component, ConfigError, Need
from .._messaging.needs import key_need
from ..lowlevel import blank_secrets
from ..sqs import Consumer, Publisher
from ._target import reporting_user_errors

# The kinds of need whose data can be encrypted with a KMS key.
ENCRYPTABLE = ("queue", "topic", "bucket")

UNSEEN = (
    "Only the members are described. Calls through boto3, an AwsClient or a BlockingPublisher are "
    "not seen, nor a message.defer outside a handler's own code: give --sends-to QUEUE, or add a "
    "component with describe_needs."
)


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What only AWS or the user knows.

    Attributes:
        redrive: The name of the dead-letter queue in the redrive policy of each queue.
        kms_keys: The key of each queue, topic or bucket. That of the name `""` is for the others.
        sends_to: The queues to which code outside the members sends.
    """

    redrive: Mapping[str, str] = field(default_factory=dict)
    kms_keys: Mapping[str, str] = field(default_factory=dict)
    sends_to: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Member:
    """*path* has the names of the inner Apps around it. *uses* has the paths of other members."""

    path: str
    component: Component
    needs: Sequence[Need]
    uses: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Description:
    """*members* are in the order of opening. *outside* has the needs of `Facts.sends_to`."""

    root: Component
    members: Sequence[Member]
    outside: Sequence[Need]
    notes: Sequence[str]

    @property
    def needs(self) -> list[Need]:
        return [*(need for member in self.members for need in member.needs), *self.outside]


def describe_app(root: Component, facts: Facts) -> Description:
    """Raise `ConfigError` for a fact that applies to nothing, since its name may be misspelt."""
    paths = {id(each): (path, each) for path, each in _walk(root, root.name, is_root=True)}
    members, notes, redriven = [], [], set()
    for path, component in paths.values():
        needs, used = _ask(path, component)
        if isinstance(component, Consumer):
            redriven.add(name := component.queue_name)
            if not any(need.purpose == "dead letters" for need in needs):
                if name in facts.redrive:
                    needs = _with_redrive(needs, name, facts.redrive[name])
                else:
                    notes.append(f"If {name} has a redrive policy, give --redrive {name}:TARGET.")
        notes += [f"{path}: {need.note}" for need in needs if need.note]
        notes += [
            f"{path} uses {each.name}, which is not a member, so its needs are left out."
            for each in used
            if id(each) not in paths
        ]
        uses = [paths[id(each)][0] for each in used if id(each) in paths and each is not component]
        needs = _with_keys(needs, facts)
        members.append(Member(path=path, component=component, needs=needs, uses=_distinct(uses)))
    outside = [need for queue in facts.sends_to for need in Publisher(queue).describe_needs()]
    found = Description(root=root, members=members, outside=_with_keys(outside, facts), notes=notes)
    names = _distinct([need.name for need in found.needs if need.kind in ENCRYPTABLE])
    for name in facts.redrive.keys() - redriven:
        raise ConfigError(f"--redrive: no consumer reads a queue named {name!r}")
    for name in facts.kms_keys.keys() - {"", *names}:
        raise ConfigError(f"--kms-key: no member uses a queue, topic or bucket named {name!r}")
    if "" not in facts.kms_keys and (unknown := [n for n in names if n not in facts.kms_keys]):
        notes.append(f"If a KMS key of yours encrypts {', '.join(unknown)}, give --kms-key.")
    return replace(found, notes=[*_distinct(notes), UNSEEN])


def _walk(component: Component, path: str, *, is_root: bool) -> Iterator[tuple[str, Component]]:
    # An App of the user's own class may have needs too.
    if type(component).describe_needs is not App.describe_needs or not isinstance(component, App):
        yield path, component
    for member in component.components if isinstance(component, App) else ():
        yield from _walk(member, member.name if is_root else f"{path}/{member.name}", is_root=False)


def _ask(path: str, component: Component) -> tuple[list[Need], list[Component]]:
    """Return the needs of *component*, and the components that it uses."""
    with reporting_user_errors(f"describe_needs of {path}"):
        given = list(component.describe_needs())
    for each in given:
        if not isinstance(each, Need | Component):
            raise ConfigError(
                f"{path}: describe_needs must yield a Need or a Component, "
                f"got a {type(each).__name__}"
            )
    needs = dict.fromkeys(_without_secrets(each) for each in given if isinstance(each, Need))
    return list(needs), [each for each in given if isinstance(each, Component)]


def _without_secrets(need: Need) -> Need:
    """Blank the password of a URL that a user's component gives by mistake."""
    texts = {name: getattr(need, name) for name in ("kind", "name", "purpose", "resource", "note")}
    blanked: dict[str, Any] = {k: blank_secrets(text) for k, text in texts.items() if "://" in text}
    return replace(need, **blanked)


def _with_redrive(needs: list[Need], name: str, target: str) -> list[Need]:
    """Return a consumer's *needs* under a redrive policy, which are those of `dead_letter`."""
    source = next(each for each in needs if (each.kind, each.name) == ("queue", name))
    [sending] = Publisher(target).describe_needs()
    # SQS keeps a redrive policy's target in the account and the region of its source.
    sending = replace(sending, purpose="dead letters", region=source.region, account=source.account)
    copying = [] if name.endswith(".fifo") else ["sqs:SendMessage"]
    extended = replace(source, actions=_distinct([*source.actions, *copying]))
    return [*(extended if each is source else each for each in needs), sending]


def _with_keys(needs: list[Need], facts: Facts) -> list[Need]:
    keys = [
        key_need(key, writes=need.writes or "sqs:SendMessage" in need.actions, region=need.region)
        for need in needs
        if need.kind in ENCRYPTABLE
        and (key := facts.kms_keys.get(need.name) or facts.kms_keys.get(""))
    ]
    return list(dict.fromkeys([*needs, *keys]))


def _distinct(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(texts))
