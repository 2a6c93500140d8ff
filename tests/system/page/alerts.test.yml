# Each rule of monitoring/alerts.yml fires on the host `ill`, and none on the host `well`.
rule_files: [../../../monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gpufence",instance="ill"}', values: 0x20 }
      - { series: 'gpufence_warnings{instance="ill",code="guard_failed"}', values: 1x20 }
      - { series: 'gpufence_refusals_total{instance="ill",code="store_unavailable"}', values: 0+1x20 }
      - { series: 'gpufence_gpu_withheld{instance="ill",reason="unhealthy"}', values: 1x20 }
      - { series: 'gpufence_gpu_withheld{instance="ill",reason="busy"}', values: 1x20 }
      - { series: 'gpufence_repairs_total{instance="ill"}', values: 0+1x20 }
      - { series: 'gpufence_gpu_idle_seconds{instance="ill"}', values: 3000+60x20 }
      - { series: 'gpufence_queue_length{instance="ill"}', values: 1x20 }
      - { series: 'up{job="gpufence",instance="well"}', values: 1x20 }
      - { series: 'gpufence_enforcing{instance="well"}', values: 1x20 }
      - { series: 'gpufence_refusals_total{instance="well",code="insufficient_gpus"}', values: 0+1x20 }
      - { series: 'gpufence_cordoned{instance="well"}', values: 1x20 }
      - { series: 'gpufence_gpu_withheld{instance="well",reason="missing"}', values: 1x20 }
      - { series: 'gpufence_repairs_total{instance="well"}', values: 50x20 }
      - { series: 'gpufence_gpu_idle_seconds{instance="well"}', values: 3000+60x20 }
      - { series: 'gpufence_queue_length{instance="well"}', values: 0x20 }
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{ labels: '{instance="ill"}', value: 7 }]
