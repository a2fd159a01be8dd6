# What scripts/serve runs: our scheduler, with a target that a small model meets on a laptop.
ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  slo: {ttft_ms: 3000, tpot_ms: 200}
