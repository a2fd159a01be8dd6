"""Who is calling, and whether they may."""

from collections import Counter
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers

from ascend_serving.config.sources.api_keys import digest, metrics_key, read_tenant_keys
from ascend_serving.engine.inputs.terms import Caller, ServiceTier, as_name
from ascend_serving.errors import counted
from ascend_serving.server.auth.audience import Audience
from ascend_serving.server.failures import ANTHROPIC, Failure

_FAIRNESS_HEADER = "x-gateway-inference-fairness-id"
# OpenAI's values, and Anthropic's `standard_only`.
_TIERS = {
    **dict.fromkeys(("auto", "default", "scale", "standard_only"), ServiceTier.DEFAULT),
    "flex": ServiceTier.FLEX,
    "priority": ServiceTier.PRIORITY,
}


class Access:
    """vLLM's own keys are the operator's: their holder, such as a gateway, may name any tenant."""

    def __init__(self, operator_keys: list[str]) -> None:
        self._operator_keys = operator_keys
        self._operators = set(map(digest, operator_keys))
        self._scrapers = self._operators | {digest(key) for key in [metrics_key()] if key}
        self.tenant_keys = read_tenant_keys()
        self._has_tenants = bool(self.tenant_keys)  # and so it stays, when all have been revoked

    def replace_keys(self, keys: dict[bytes, str]) -> list[str]:
        """Returns what has changed, in words."""
        old, new, self.tenant_keys = self.tenant_keys.items(), keys.items(), keys
        return [
            f"{tenant} {verb} {counted(count, 'key')}"
            for verb, entries in (("loses", old - new), ("gains", new - old))
            for tenant, count in sorted(Counter(tenant for _, tenant in entries).items())
        ]

    @property
    def tenants(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.tenant_keys.values()))

    def opens_metrics(self, headers: Headers) -> bool:
        return not self._has_tenants or _key_in(headers) in self._scrapers

    def admit(self, headers: Headers, audience: Audience) -> Caller:
        if self._has_tenants or self._operators:
            key = _key_in(headers)
            if key not in self.tenant_keys and key not in self._operators:
                raise Failure(
                    HTTPStatus.UNAUTHORIZED,
                    "This route needs an API key, sent as `Authorization: Bearer KEY`.",
                )
            if tenant := self.tenant_keys.get(key):
                if audience is Audience.OPERATOR:
                    raise Failure(
                        HTTPStatus.FORBIDDEN,
                        "A tenant's key does not open this route. Check the path and the method, "
                        "or use the operator's key (--api-key).",
                    )
                return Caller(tenant, by_key=True)
        header = headers.get(_FAIRNESS_HEADER, "").encode("latin-1").decode(errors="replace")
        return Caller(as_name(header))

    def for_vllm(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """The headers of an accepted request, with a key that vLLM's own check knows."""
        if not self._operator_keys:
            return headers
        others = [header for header in headers if header[0] != b"authorization"]
        return [*others, (b"authorization", f"Bearer {self._operator_keys[0]}".encode())]


def _key_in(headers: Headers) -> bytes:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send their key in a header of its own.
    return digest(key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))


def with_body(caller: Caller, fields: dict[str, Any], path: str) -> Caller:
    """vLLM does not pass OpenAI's `user`, `prompt_cache_key` and `service_tier` to the engine."""
    tier = fields.get("service_tier")
    if tier is not None and not (isinstance(tier, str) and tier in _TIERS):
        raise Failure(
            HTTPStatus.BAD_REQUEST,
            f"service_tier is {str(tier)[:60]!r}. Give auto, default, flex or priority.",
        )
    metadata = fields.get("metadata") if path in ANTHROPIC else None
    user = metadata.get("user_id") if isinstance(metadata, dict) else None
    return replace(
        caller,
        tenant=caller.tenant or as_name(user) or as_name(fields.get("user")),
        session=as_name(fields.get("prompt_cache_key")),
        tier=_TIERS[tier or "auto"],
    )
