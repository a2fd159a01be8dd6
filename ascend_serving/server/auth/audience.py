"""Whom each route is for. A route that is not listed here is the operator's."""

from enum import Enum

from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import Scope


class Audience(Enum):
    PUBLIC = "public"
    TENANT = "tenant"
    OPERATOR = "operator"


_PUBLIC = ("/health", "/health_generate", "/ping", "/metrics")
_TENANTS = {
    "POST": (
        "/v1/completions",
        "/v1/completions/render",
        "/v1/completions/derender",
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/chat/completions/render",
        "/v1/chat/completions/derender",
        "/v1/responses",
        "/v1/responses/render",
        "/v1/responses/{id}/cancel",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/messages/render",
        "/cohere/v2/chat",
        "/cohere/v2/chat/render",
        "/v1/decisions",
        "/v1/systemone",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/inference/v1/generate",
        "/invocations",
        "/generative_scoring",
        "/v1/embeddings",
        "/v2/embed",
        "/pooling",
        "/classify",
        "/score",
        "/v1/score",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/tokenize",
        "/detokenize",
    ),
    "GET": (
        "/v1/models",
        "/v1/responses/{id}",
        "/v1/ascend_serving/status",
        "/tokenizer_info",
        "/version",
        "/load",
        "/openapi.json",
        "/docs",
        "/docs/oauth2-redirect",
        "/redoc",
        "/static/{file:path}",
    ),
    "WEBSOCKET": ("/v1/realtime",),
}
_PATTERNS = {
    method: [compile_path(path)[0] for path in paths] for method, paths in _TENANTS.items()
}


def route_path(scope: Scope) -> str:
    """The path below `--root-path`, which a proxy may or may not have taken off."""
    path, root = scope["path"], scope.get("root_path", "")
    return (path.removeprefix(root) if path.startswith(f"{root}/") else path).rstrip("/")


def audience_of(scope: Scope) -> Audience:
    path, method = route_path(scope), scope.get("method", "WEBSOCKET")
    if scope["type"] == "http" and (path in _PUBLIC or _is_preflight(scope)):
        return Audience.PUBLIC
    patterns = _PATTERNS.get("GET" if method == "HEAD" else method, ())
    return Audience.TENANT if any(p.fullmatch(path) for p in patterns) else Audience.OPERATOR


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with this, and vLLM's CORS middleware answers it before any route."""
    needed = {"origin", "access-control-request-method"}
    return scope["method"] == "OPTIONS" and needed <= set(Headers(scope=scope))
