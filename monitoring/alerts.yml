# Alert rules for Prometheus. They expect the scrape job to be called `gpufence`.
groups:
  - name: gpufence
    rules:
      - alert: GpufenceDown
        expr: up{job="gpufence"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its fences stay, but nothing is granted or mended."

      - alert: GpufenceNotEnforcing
        expr: gpufence_enforcing == 0 or gpufence_warnings{code=~"repair_failed|guard_failed"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A fence on {{ $labels.instance }} may be open. Run gpufence doctor there."

      - alert: GpufenceGrantsFail
        expr: increase(gpufence_refusals_total{code=~"enforcement_failed|store_unavailable|internal"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses requests with {{ $labels.code }}."

      - alert: GpufenceGpuBroken
        expr: gpufence_gpu_withheld{reason=~"unhealthy|missing"} == 1 unless on (instance) gpufence_cordoned == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is {{ $labels.reason }}."

      - alert: GpufenceStray
        expr: gpufence_gpu_withheld{reason="busy"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A process uses GPU {{ $labels.index }} of {{ $labels.instance }} without holding it."

      - alert: GpufenceRepairsRecur
        expr: increase(gpufence_repairs_total[1h]) > 10
        labels: { severity: warning }
        annotations:
          summary: "Something keeps changing the agent's cgroups on {{ $labels.instance }}."

      - alert: GpufenceIdleWhileOthersWait
        expr: gpufence_gpu_idle_seconds > 3600 and on (instance) gpufence_queue_length > 0
        labels: { severity: info }
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} has been held but idle for an hour, while others wait."
