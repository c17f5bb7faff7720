# Example alerts for `dltop export --prometheus`.
groups:
  - name: dltop
    rules:
      - alert: TrainingHung
        expr: dltop_state{state=~"hung|crashed"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The job on {{ $labels.instance }} is {{ $labels.state }}. Run dltop there for the cause.
      - alert: TrainingStarved
        expr: dltop_rank_wait_ratio > 0.2 and on (job, instance) dltop_state{state="slow"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} waits for input {{ $value | humanizePercentage }} of the time.
      - alert: TrainingDataWrong
        expr: dltop_data_warning == 1
        labels:
          severity: warning
        annotations:
          summary: The job on {{ $labels.instance }} has the warning {{ $labels.code }}. Run dltop there for the fix.
