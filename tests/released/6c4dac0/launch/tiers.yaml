ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  constraints: engine
  slo: {ttft_ms: 3000, tpot_ms: 50, max_ttft_ms: 20000}
  priority_order: higher_first
  tenants:
    chat: {priority: 2, max_wait_ms: 10000}
    agents: {priority: 1, max_priority: 2, tokens_per_minute: 600000}
    night: {background: true}
