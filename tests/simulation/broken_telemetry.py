"""Observers and log filters that raise. No promise may depend on them."""

import contextlib
import io
import logging


def failing_observer(observation):
    raise RuntimeError("the observer fails")


def _failing_filter(record):
    raise RuntimeError("the log filter fails")


@contextlib.contextmanager
def no_logging():
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def failing_log_filter():
    """Make every log call of the package, at any level, meet a filter that raises."""
    logger = logging.getLogger("trioruntime")
    handler = logging.StreamHandler(io.StringIO())
    handler.addFilter(_failing_filter)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
