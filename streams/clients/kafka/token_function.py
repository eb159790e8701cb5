"""The user's function that gives tokens for SASL/OAUTHBEARER, as Amazon MSK's IAM needs."""

import inspect
import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from streams.core.errors import SettingsError

# No token lasts until the year 5000: so large a time is in milliseconds, as MSK's signer gives it.
_MILLISECONDS_MIN = 1e11
_USAGE = "it must return (token, expiry), with the expiry as a Unix time"


class TokenFunction:
    """librdkafka's `oauth_cb`. It is called at the start, and before each token expires."""

    def __init__(self, name: str, config: str) -> None:
        self.trouble = ""
        """Why the last call gave no token. It never holds the function's own words."""
        self._name = name
        try:
            self._function: Callable[..., Any] = resolve_name(name)
            takes_config = bool(inspect.signature(self._function).parameters)
        except Exception as error:
            raise SettingsError(
                f"STREAMS_KAFKA_CONFIG: cannot use oauth_cb={name}: {error}. Write it as "
                "module:function, for a module that is installed or on PYTHONPATH"
            ) from None
        self._arguments = [config] if takes_config else []

    def __call__(self, _config: str | None = None) -> tuple[Any, ...]:
        try:
            answer = self._function(*self._arguments)
        except Exception as error:
            raise self._failure(f"it raised {type(error).__name__}") from None
        match answer:
            case (str() as token, int() | float() as expiry, *rest):
                expiry = expiry / 1000 if expiry > _MILLISECONDS_MIN else float(expiry)
                if expiry > time.time():
                    self.trouble = ""
                    return token, expiry, *rest
        raise self._failure(f"{_USAGE} in the future")

    def _failure(self, cause: str) -> Exception:
        self.trouble = f"the token function {self._name} failed: {cause}"
        return RuntimeError(self.trouble)
