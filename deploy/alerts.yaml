# Prometheus alert rules. They expect the servers to be scraped as the job "ascend-serving".
groups:
  - name: ascend-serving
    rules:
      - alert: ServerDown
        expr: up{job="ascend-serving"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: EngineStalled
        expr: >-
          sum by (instance) (vllm:num_requests_running) > 0
          and sum by (instance) (rate(vllm:generation_tokens_total[2m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has running requests and writes no tokens. Restart it."
      - alert: TargetMissed
        expr: >-
          sum by (instance, tenant) (rate(ascend_serving:requests_met_total[10m]))
          / sum by (instance, tenant) (rate(ascend_serving:requests_met_total[10m])
          + rate(ascend_serving:requests_missed_total[10m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Under 90% of {{ $labels.tenant }} meets the target. Run ascend-serving status."
      - alert: QueueGrowing
        expr: sum by (instance) (deriv(ascend_serving:queued_tokens[10m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets more than it can compute. Add a replica."
      - alert: Overloaded
        expr: max by (instance) (ascend_serving:overloaded) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Waits on {{ $labels.instance }} may pass max_ttft_ms. Add a replica."
      - alert: RequestsRejected
        expr: sum by (instance, reason) (rate(ascend_serving:requests_rejected_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away: {{ $labels.reason }}."
      - alert: StepsMispredicted
        expr: >-
          avg_over_time(ascend_serving:step_actual_seconds[10m])
          / avg_over_time(ascend_serving:step_predicted_seconds[10m]) > 1.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Steps on {{ $labels.instance }} take longer than predicted. Is the host busy?"
      - alert: ReloadFailed
        expr: max by (instance) (ascend_serving:reload_failed) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a changed file and keeps its old settings. See its log."
      - alert: RequestLogLosingLines
        expr: sum by (instance) (rate(ascend_serving:request_log_dropped_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The request log of {{ $labels.instance }} loses lines. Is its disk full?"
