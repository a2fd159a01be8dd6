# Interactive traffic. A request's priority is 0 to 9, and 9 is the most urgent.
ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  constraints: engine  # later turns need the prefix cache
  slo: {ttft_ms: 500, tpot_ms: 50}
  policy: priority
  priority_order: higher_first
  preemption_mode: swap  # recomputes where swapping cannot work
  tenants:
    "*": {max_priority: 9}  # what a tenant's API key may ask for
