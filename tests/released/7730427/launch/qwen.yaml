# The launch that ModelArts documents for Qwen: chunked prefill, in graph mode.
ascend_serving_version: 1
ascend_turbo_graph_config:
  enabled: true
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
