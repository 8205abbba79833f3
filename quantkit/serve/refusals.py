"""The failures of requests. Each dialect has its own shape for them."""

import logging
from collections.abc import Mapping

from quantkit.errors import (
    ArgumentError,
    ContextFullError,
    Error,
    FileChangedError,
    TemplateError,
    UnsupportedError,
)
from quantkit.serve.grammars.keywords import SchemaError

_LOG = logging.getLogger("quantkit")


class RequestError(Error):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> "RequestError":
        if isinstance(error, RequestError):
            return error
        if isinstance(error, SchemaError):
            return cls(str(error), code="invalid_schema")
        if isinstance(error, ArgumentError | TemplateError | UnsupportedError):
            return cls(str(error))
        if isinstance(error, ContextFullError):
            return cls(str(error), code="context_length_exceeded")
        if isinstance(error, FileChangedError):  # the worker logs the details, once
            message = "The model's file changed while it was in use. Restart the server."
            return cls(message, status=503, code="model_file_changed")
        if isinstance(error, Error):
            _LOG.warning("A request failed. %s", error)
            return cls(str(error), status=500)
        _LOG.warning("A request failed with %r.", error)
        return cls(f"The server failed with {type(error).__name__}. See its log.", status=500)


class ClientGoneError(Exception):
    pass


def full(why: str) -> RequestError:
    message = f"The server is full: {why}. Try again shortly."
    return RequestError(message, status=429, code="queue_full", headers={"Retry-After": "1"})


def too_long(count: str, context: int, param: str) -> RequestError:
    return RequestError(
        f"The prompt has {count} tokens, but the context holds {context} tokens. "
        "Shorten it, or start the server with a larger context (-c).",
        param,
        code="context_length_exceeded",
    )
