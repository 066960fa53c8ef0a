"""Who may call the server."""

import hmac
import re

from fastapi import Request

from neurologic_ltl.integrations.server.config import API_KEY_VARIABLE, is_loopback
from neurologic_ltl.integrations.server.errors import ApiError


def check_access(request: Request, api_key: str | None) -> None:
    """Require `api_key`. Without one, refuse what a web page can send to a loopback address."""
    if api_key:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_match = hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_match:
            message = "the API key is missing or incorrect; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")
        return
    host = request.headers.get("host", "")
    if not is_loopback(re.sub(r":\d+$", "", host).removeprefix("[").removesuffix("]")):
        message = f"the Host header must name a loopback address, unless {API_KEY_VARIABLE} is set"
        raise ApiError(403, message)
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise ApiError(403, "requests from the pages of another site are refused")
