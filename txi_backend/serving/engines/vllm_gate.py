"""Middleware that asks for vLLM's API key on every route but health and metrics. It runs without txi."""

import hmac
import os
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self.app, self.key = app, os.environb[b"VLLM_API_KEY"]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self.admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})

    def admits(self, scope: Any) -> bool:
        method, headers = scope.get("method"), dict(scope["headers"])
        if method == "GET" and scope["path"] in ("/health", "/metrics", "/metrics/"):
            return True
        if method == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers:
            return True  # A browser sends no key in a preflight, which the CORS middleware answers itself.
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        return bool(given) and scheme.lower() == b"bearer" and hmac.compare_digest(given, self.key)
