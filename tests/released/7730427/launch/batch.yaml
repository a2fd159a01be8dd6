# Offline jobs: the most tokens a second, in order of arrival.
ascend_serving_version: 1
ascend_scheduler_config:
  enabled: true
  chunked_prefill_enabled: true
  policy: fcfs
  chunk_size: 16384
  overload: {max_wait_ms: 86400000}  # a batch may queue for a day
