"""Failures, in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from quantkit.errors import ArgumentError, Error, TemplateError

_LOG = logging.getLogger("quantkit")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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
        self.status, self._param, self._code, self._headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> "RequestError":
        if isinstance(error, RequestError):
            return error
        if isinstance(error, ArgumentError | TemplateError):
            return cls(str(error))
        if isinstance(error, Error):
            _LOG.warning("A request failed. %s", error)
            return cls(str(error), status=500)
        _LOG.warning("A request failed with %r.", error)
        return cls(f"The server failed with {type(error).__name__}. See its log.", status=500)

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()  # a path may hold lone surrogates
        return {"error": {"message": message, "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self._headers)
