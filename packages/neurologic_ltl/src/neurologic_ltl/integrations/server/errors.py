"""Errors in OpenAI's shape."""

import logging

from pydantic import ValidationError

from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.parser import FormulaError
from steertext_shared.errors import InputError

logger = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def to_json(self) -> dict[str, object]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": "rate_limit_error" if self.status == 429 else error_type,
                "param": self.param,
                "code": self.code,
            }
        }


def convert_error(error: BaseException) -> ApiError:
    """An unexpected error is logged, and its text is not sent to the client."""
    match error:
        case ApiError():
            return error
        case ExceptionGroup():
            return convert_error(error.exceptions[0])
        case ValidationError():
            details = error.errors()[0]
            param = ".".join(map(str, details["loc"]))
            return ApiError(400, f"{param or 'body'}: {details['msg']}", param=param or None)
        case InputError() | UnsatisfiableError():
            message = str(error).replace("max_new_tokens", "max_tokens")
            if isinstance(error, FormulaError | UnsatisfiableError):
                return ApiError(400, message, code="invalid_constraint", param="constraint")
            is_too_long = message.startswith("the prompt has")
            return ApiError(400, message, code="context_length_exceeded" if is_too_long else None)
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "the server failed to process this request; see its log")
