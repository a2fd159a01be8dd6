"""Why a request waits."""

from enum import Enum


class Reason(str, Enum):
    SEATS = "seats"
    LORA_SLOTS = "lora_slots"
    KV_NOW = "kv_now"
    KV_FUTURE = "kv_future"
    SESSIONS = "sessions"
    BATCH_TIME = "batch_time"
    PREFILL_REQUESTS = "prefill_requests"
    STEP_TOKENS = "step_tokens"
    STEP_TIME = "step_time"
    LATE = "late"
    TENANT_QUOTA = "tenant_quota"
    SHARED_PREFIX = "shared_prefix"
    HELD = "held"
    ENCODER_CACHE = "encoder_cache"
    INPUT = "input"
    BACKGROUND = "background"
    PAUSED = "paused"


NO_MEMORY = (Reason.KV_NOW, Reason.KV_FUTURE)
# A longer step would not lift these, for the whole queue or for one request.
NO_ROOM = (Reason.SEATS, *NO_MEMORY, Reason.BATCH_TIME, Reason.PAUSED)
OWN_OBSTACLES = (Reason.INPUT, Reason.LORA_SLOTS)
