"""Who is calling, and whether they may."""

from dataclasses import replace
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers

from ascend_serving.config.api_keys import digest, read_tenant_keys
from ascend_serving.engine.inputs.caller import Caller, ServiceTier, as_name
from ascend_serving.server.audience import Audience
from ascend_serving.server.failures import Failure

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
        self._tenants: dict[bytes, str | None] = {}
        self.replace_tenant_keys(read_tenant_keys())

    def replace_tenant_keys(self, keys: dict[bytes, str]) -> bool:
        """Returns whether they differ from the keys before."""
        before = self._tenants
        self._tenants = {**dict.fromkeys(map(digest, self._operator_keys)), **keys}
        return self._tenants != before

    @property
    def tenants(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self._tenants.values())))

    def admit(self, headers: Headers, audience: Audience) -> Caller:
        if self._tenants:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Anthropic's clients send their key in a header of its own.
            key = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if digest(key) not in self._tenants:
                raise Failure(
                    HTTPStatus.UNAUTHORIZED,
                    "This route needs an API key, sent as `Authorization: Bearer KEY`.",
                )
            if tenant := self._tenants[digest(key)]:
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


def with_body(caller: Caller, fields: dict[str, Any]) -> Caller:
    """vLLM does not pass OpenAI's `user`, `prompt_cache_key` and `service_tier` to the engine."""
    tier = fields.get("service_tier")
    if tier is not None and not (isinstance(tier, str) and tier in _TIERS):
        raise Failure(
            HTTPStatus.BAD_REQUEST,
            f"service_tier is {str(tier)[:60]!r}. Give auto, default, flex or priority.",
        )
    return replace(
        caller,
        tenant=caller.tenant or as_name(fields.get("user")),
        session=as_name(fields.get("prompt_cache_key")),
        tier=_TIERS[tier or "auto"],
    )
