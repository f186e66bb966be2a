from ._core.errors import ConfigError, LifecycleError
from ._core.supervision import Backoff

__all__ = ["Backoff", "ConfigError", "LifecycleError"]
