"""The option `--policy FILE`, and the `LocalAws` that the commands serve."""

import json
from typing import TYPE_CHECKING, Any

import click

from .. import ConfigError
from ._exit import SetupError
from ._text import escaped

if TYPE_CHECKING:
    from ..local import LocalAws

# IAM allows about 10,000 characters in a role's policies, not counting white space.
MAX_BYTES = 2**20

policy_option = click.option(
    "--policy",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Have the local AWS deny what this IAM policy does not allow.",
)


def create_local_aws(policy_path: str | None) -> "LocalAws":
    """Return a `LocalAws` that makes queues on demand, and enforces the policy in the file."""
    from ..local import LocalAws

    if policy_path is None:
        return LocalAws(auto_create=True)
    try:
        return LocalAws(auto_create=True, policy=_read(policy_path))
    except OSError as error:
        problem = error.strerror or "it cannot be read"
    except ConfigError as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    raise SetupError(escaped(f"--policy {policy_path}: {problem}"))


def _read(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"a policy may have {MAX_BYTES:,} bytes at most")
    # Given bytes, `json` skips a BOM, and also reads the UTF-16 that PowerShell's `>` writes.
    document = json.loads(data, object_pairs_hook=_without_repeats)
    if not isinstance(document, dict):
        raise ConfigError("a policy must be a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ConfigError(f"one object has the element {name!r:.80} twice")
        found[name] = value
    return found
