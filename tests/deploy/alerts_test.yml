# For `promtool test rules`. Each alert has a series that fires it, and one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: replicas stop answering, and then leave service discovery
    interval: 1m
    input_series:
      - {series: 'up{job="nibble", instance="a"}', values: 1x20 stale}
      - {series: 'up{job="nibble", instance="b"}', values: 1 0x19 stale}
      - {series: 'up{job="other", instance="c"}', values: 1x30}
    alert_rule_test:
      - {alertname: NibbleReplicaDown, eval_time: 10m}
      - alertname: NibbleReplicaDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: nibble, instance: b}
            exp_annotations: {summary: b has not answered for 15 minutes.}
      - {alertname: NibbleDown, eval_time: 22m}
      - alertname: NibbleDown
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica answers.}

  - name: errors count, and clients that leave do not
    interval: 1m
    input_series:
      - series: vllm:request_success_total{job="nibble", model_name="a", finished_reason="error"}
        values: 0+10x20
      - series: vllm:request_success_total{job="nibble", model_name="a", finished_reason="stop"}
        values: 0+90x20
      - series: vllm:request_success_total{job="nibble", model_name="b", finished_reason="error"}
        values: 0x20
      - series: vllm:request_success_total{job="nibble", model_name="b", finished_reason="abort"}
        values: 0+90x20
    alert_rule_test:
      - alertname: NibbleRequestsFail
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: a}
            exp_annotations: {summary: 10% of requests fail. The log has the causes.}

  - name: lasting overload counts, and a burst does not
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{job="nibble", instance="a"}', values: 64x20}
      - {series: 'vllm:num_requests_waiting{job="nibble", instance="a"}', values: 100x20}
      - {series: 'vllm:num_preemptions_total{job="nibble", instance="a"}', values: 0+30x20}
      - {series: 'vllm:num_requests_running{job="nibble", instance="b"}', values: 64x20}
      - {series: 'vllm:num_requests_waiting{job="nibble", instance="b"}', values: 3x10 500x9}
      - {series: 'vllm:num_preemptions_total{job="nibble", instance="b"}', values: 0x10 900x9}
    alert_rule_test:
      - alertname: NibbleQueueIsLong
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, job: nibble, instance: a}
            exp_annotations: {summary: More requests wait than run on a. Add a replica.}
      - alertname: NibbleCacheIsTooSmall
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, job: nibble, instance: a}
            exp_annotations:
              summary: >-
                a keeps recomputing requests. Give its KV cache more memory, or lower
                --max-num-seqs.

  - name: one slow request in 10 counts, and one in 100 does not
    interval: 1m
    input_series:
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="a", le="10"}
        values: 0+90x20
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="a", le="20"}
        values: 0+100x20
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="a", le="+Inf"}
        values: 0+100x20
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="b", le="10"}
        values: 0+99x20
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="b", le="20"}
        values: 0+100x20
      - series: vllm:time_to_first_token_seconds_bucket{job="nibble", model_name="b", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: NibbleFirstTokenIsSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: a}
            exp_annotations: {summary: One request in 20 waits more than 10 s for its first token.}

  - name: a full queue counts, and wrong requests do not
    interval: 1m
    input_series:
      - series: vllm:request_refused_total{job="nibble", instance="a", reason="overloaded"}
        values: 0+5x10
      - series: vllm:request_refused_total{job="nibble", instance="b", reason="invalid"}
        values: 0+5x10
    alert_rule_test:
      - alertname: NibbleIsOverloaded
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: nibble, instance: a, reason: overloaded}
            exp_annotations: {summary: a keeps refusing requests with 429. Add a replica.}

  - name: storage is measured against its own limit
    interval: 1m
    input_series:
      - {series: 'nibble_fine_tuning_storage_bytes{job="nibble", instance="a"}', values: 95x15}
      - {series: 'nibble_fine_tuning_storage_bytes{job="nibble", instance="b"}', values: 95x15}
      - series: nibble_fine_tuning_storage_limit_bytes{job="nibble", instance="a"}
        values: 100x15
      - series: nibble_fine_tuning_storage_limit_bytes{job="nibble", instance="b"}
        values: 200x15
    alert_rule_test:
      - alertname: NibbleStorageIsNearlyFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: nibble, instance: a}
            exp_annotations: {summary: "Delete files or models on a, or raise --max-storage-size."}
