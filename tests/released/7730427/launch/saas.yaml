# Many customers on one server. Each gets an equal share, with its own quotas.
# To weight or exempt one, copy this file and name it under tenants.
ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  constraints: engine  # later turns need the prefix cache
  slo: {ttft_ms: 3000, tpot_ms: 50}
  policy: wfq
  tenants:
    "*": {max_running: 64, max_queued: 256}
