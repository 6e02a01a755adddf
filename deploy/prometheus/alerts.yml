# The thresholds are a start: set those of latency to what your users should get.
groups:
  - name: nibble
    rules:
      # A stopped container leaves service discovery, so it has no `up` to be 0.
      - alert: NibbleDown
        expr: absent(up{job="nibble"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers.

      - alert: NibbleReplicaDown
        expr: up{job="nibble"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered for 15 minutes."

      - alert: NibbleRequestsFail
        expr: |
          sum by (model_name) (
            rate(vllm:request_success_total{job="nibble", finished_reason="error"}[5m])
          ) / sum by (model_name) (rate(vllm:request_success_total{job="nibble"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The log has the causes."

      - alert: NibbleIsOverloaded
        expr: rate(vllm:request_refused_total{job="nibble", reason="overloaded"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests with 429. Add a replica."

      - alert: NibbleQueueIsLong
        expr: |
          vllm:num_requests_waiting{job="nibble"} > vllm:num_requests_running{job="nibble"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More requests wait than run on {{ $labels.instance }}. Add a replica."

      - alert: NibbleCacheIsTooSmall
        expr: rate(vllm:num_preemptions_total{job="nibble"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} keeps recomputing requests. Give its KV cache more memory, or
            lower --max-num-seqs.

      - alert: NibbleFirstTokenIsSlow
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (
            rate(vllm:time_to_first_token_seconds_bucket{job="nibble"}[5m])
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits more than 10 s for its first token.

      - alert: NibbleStorageIsNearlyFull
        expr: |
          nibble_fine_tuning_storage_bytes{job="nibble"}
            / nibble_fine_tuning_storage_limit_bytes{job="nibble"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Delete files or models on {{ $labels.instance }}, or raise --max-storage-size."
