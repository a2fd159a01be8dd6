# Coding agents, and other long sessions whose turns repeat their whole history.
ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  constraints: engine  # every turn needs the prefix cache
  slo: {ttft_ms: 5000, tpot_ms: 80}
  cache: {host_gib: auto}
