"""The STS service, which tells a client the account that a topic's ARN needs."""

from collections.abc import Iterable

from ._account import ACCOUNT_ID
from ._http import Codec
from ._query_codec import QueryCodec
from ._service import Json, Permission


class Sts:
    """Implements `Service` for STS."""

    codec: Codec = QueryCodec("https://sts.amazonaws.com/doc/2011-06-15/")
    operations = ("GetCallerIdentity",)

    def permissions(self, operation: str, params: Json) -> Iterable[Permission]:
        # STS answers this even where a policy denies it.
        return ()

    async def perform(self, operation: str, params: Json) -> Json:
        arn = f"arn:aws:iam::{ACCOUNT_ID}:root"
        return {"UserId": ACCOUNT_ID, "Account": ACCOUNT_ID, "Arn": arn}
