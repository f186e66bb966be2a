"""`CloudWatchLogs(capture=)`, which attaches its own handler to the root logger."""

import logging
import sys

import pytest

from trioruntime import App, ConfigError, Job, StartError
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.local import Fault

logger = logging.getLogger("shop")


def root_settings():
    return logging.root.level, list(logging.root.handlers)


@pytest.mark.parametrize("level", [logging.INFO, "info"])
async def test_records_are_shipped_while_it_is_open(local_aws, autojump_clock, level):
    async def work():
        logger.debug("too low")
        logger.info("order %d", 1)

    before = root_settings()
    async with App(CloudWatchLogs("group", "stream", capture=level), Job(work)).running():
        pass
    logger.error("too late")
    lines = [event.message for event in local_aws.log_events("group", "stream")]
    assert [line for line in lines if "shop" in line] == ["INFO shop: order 1"]
    assert not any("httpx" in line for line in lines)
    assert root_settings() == before


async def test_warnings_are_still_printed_if_there_was_no_handler(local_aws, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    async with CloudWatchLogs("group", "stream", capture=logging.INFO).running():
        logger.info("only shipped")
        logger.warning("printed too")
    assert capsys.readouterr().err == "printed too\n"
    assert logging.root.handlers == []


async def test_a_failed_start_leaves_logging_as_it_was(local_aws, autojump_clock):
    local_aws.inject("CreateLogStream", Fault.error("AccessDeniedException", status=400))
    before = root_settings()
    with pytest.raises(StartError):
        await CloudWatchLogs("group", "stream", capture=logging.DEBUG).serve()
    assert root_settings() == before


@pytest.mark.parametrize("level", [True, "loud", -1, sys.stderr])
def test_a_bad_level_is_named(level):
    with pytest.raises(ConfigError, match="capture must be a level"):
        CloudWatchLogs("group", "stream", capture=level)
