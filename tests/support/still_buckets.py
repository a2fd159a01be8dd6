"""A middleware that stops the rate limits' clock, and shows what each tenant has been charged."""

from starlette.responses import JSONResponse

from ascend_serving.server.limits.token_buckets import TokenBuckets

buckets = TokenBuckets(":memory:", clock=lambda: 0.0)
TokenBuckets.of_this_server = lambda api_processes: buckets


class Charged:
    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        _, is_ours, tenant = scope.get("path", "").partition("/charged/")
        app = JSONResponse(buckets.used(f"all:{tenant}", 1)) if is_ours else self._app
        await app(scope, receive, send)
