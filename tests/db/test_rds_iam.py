"""`rds_iam`. PostgreSQL cannot check a token, so tests of logins use a password in its place."""

import datetime
import logging
from unittest import mock

import botocore.session
import pytest
import sqlalchemy

from tests.db.paths import transact
from tests.postgres_server import PASSWORD
from trioruntime import ConfigError, StartError
from trioruntime.aws import AwsClient
from trioruntime.db import rds_iam


@pytest.mark.parametrize("token", [None, "session/token+="])
@pytest.mark.parametrize(
    ("url", "host", "port", "user", "region"),
    [
        ("postgresql://app@db.example/shop", "db.example", 5432, "app", "us-east-2"),
        ("mysql://a%20b%2B@db.example/shop", "db.example", 3306, "a b+", "us-east-2"),
        (
            "postgresql+asyncpg://app@a.b.eu-west-1.rds.amazonaws.com:6543/shop?sslmode=require",
            "a.b.eu-west-1.rds.amazonaws.com",
            6543,
            "app",
            "eu-west-1",
        ),
    ],
)
async def test_a_token_equals_botocores(url, host, port, user, region, token, caplog):
    session = botocore.session.Session()
    session.set_credentials("AKIDEXAMPLE", "secret", token)
    theirs = session.create_client("rds", region_name=region)
    now = datetime.datetime(2030, 1, 2, 3, 4, 5)
    with (
        mock.patch("botocore.auth.get_current_datetime", return_value=now),
        mock.patch("time.gmtime", return_value=now.timetuple()),
    ):
        caplog.set_level(logging.DEBUG)
        async with AwsClient(session=session, region="us-east-2") as aws:
            ours = await rds_iam(url, aws=aws)()
        assert ours.password.rpartition("=")[2] not in caplog.text
        assert ours.password == theirs.generate_db_auth_token(host, port, user)
    assert "Signature" not in repr(ours) + str(ours)


def without_password(url):
    return sqlalchemy.make_url(url)._replace(password=None)


async def test_each_connection_gets_a_token_that_no_url_or_log_holds(on_postgres, caplog):
    caplog.set_level(logging.DEBUG)
    with mock.patch("trioruntime.aws._rds.auth_token", return_value=PASSWORD) as sign:
        async with on_postgres.kind(rds_iam(without_password(on_postgres.url))).running() as db:
            before = sign.await_count
            for _ in range(3):
                await db._dispose()
                await transact(db, "SELECT 1")
                await transact(db, "SELECT 1")
            assert sign.await_count == before + 3
            assert db._engine.url.password is None
    assert PASSWORD not in caplog.text


async def test_a_refused_token_stays_out_of_the_error(on_postgres, caplog):
    with pytest.raises(StartError) as refused:
        await on_postgres.kind(rds_iam(without_password(on_postgres.url))).serve()
    assert "X-Amz" not in str(refused.getrepr(style="native")) + caplog.text


@pytest.mark.parametrize(
    "url", ["postgresql://app:secret@host/shop", "postgresql://host/shop", "sqlite://", "secret"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="rds_iam: the URL must") as refused:
        rds_iam(url)
    assert "secret" not in str(refused.value)
