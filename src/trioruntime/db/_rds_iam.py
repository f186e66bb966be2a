"""Logging in to Amazon RDS with an IAM token in place of a password."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from sqlalchemy import URL

from .. import ConfigError, Need
from ..lowlevel import Validator
from ._urls import parse_url

if TYPE_CHECKING:
    from ..aws import AwsClient

DEFAULT_PORTS = {"postgres": 5432, "postgresql": 5432, "mysql": 3306, "mariadb": 3306}


def rds_iam(url: str | URL, *, aws: "AwsClient | None" = None) -> Callable[[], Awaitable[URL]]:
    """Return a URL function that gives each new connection of a database a fresh IAM token.

    Args:
        url: The database's URL, with a user and RDS's own host name, and without a password.
        aws: The client whose credentials sign. By default the usual AWS settings apply.
    """
    return RdsIam(url, aws)


class RdsIam:
    """What `rds_iam` returns. A database knows this class, and keeps none of its tokens."""

    def __init__(self, text: str | URL, aws: "AwsClient | None") -> None:
        # A service with other databases does not pay for importing the AWS client.
        from ..aws import AwsClient

        url = self._url = parse_url("rds_iam", text)
        port = url.port or DEFAULT_PORTS.get(url.get_backend_name())
        if not (url.host and url.username and port) or url.password:
            raise ConfigError("rds_iam: the URL must have a user and a host, and no password")
        self._login = (url.host, port, url.username)
        # A client that only signs opens no connection, so it needs no closing.
        self._aws = Validator("rds_iam").instance("aws", aws or AwsClient(), AwsClient)

    def need(self) -> Need:
        from ..aws._rds import REGION_IN_HOST

        host, _, user = self._login
        found = REGION_IN_HOST.search(host)
        return Need(
            "database user",
            user,
            actions=["rds-db:connect"],
            resource=f"dbuser:${{DbiResourceId}}/{user.replace('$', '${$}')}",
            region=found[1] if found else self._aws._given_region,
        )

    async def __call__(self) -> URL:
        from ..aws._rds import auth_token

        return self._url.set(password=await auth_token(self._aws, *self._login))
