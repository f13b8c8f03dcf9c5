"""Errors in OpenAI's shape, each with the field that caused it."""

import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ...errors import Error, LostError, OptionError, UnsupportedError
from ...generation.engine import OutOfMemoryError
from ...generation.queue import QueueFullError, StoppedError, UnavailableError

_KINDS = (
    (QueueFullError, 429, "queue_full"),
    (UnavailableError | LostError, 503, "unavailable"),
    (OutOfMemoryError, 500, "out_of_memory"),
    (StoppedError, 499, "cancelled"),
    (OptionError | UnsupportedError, 400, "invalid_value"),
    (Exception, 500, "failed"),
)


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.detail, None, error.status_code, re.sub(r"\W+", "_", error.detail.lower())[:64])
        status, code = next((status, code) for kind, status, code in _KINDS if isinstance(error, kind))
        if not isinstance(error, Error):
            return cls("the server has failed: its log has the cause", None, status, code)
        return cls(error.in_fields or str(error), error.field if status == 400 else None, status, code)

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        message = str(self).encode(errors="replace").decode()
        return {"message": message, "type": kind or "invalid_request_error", "param": self.param, "code": self.code}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "10"}}
        headers[500] = {"x-should-retry": "false"}  # or OpenAI's client would have it generated three times
        return JSONResponse({"error": self.to_dict()}, self.status, headers.get(self.status))
