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
      # A stall may be a slow upload. With proof, or after --hung-after, it becomes hung and pages.
      - alert: TrainingStalled
        expr: dltop_state{state="stalled"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The job on {{ $labels.instance }} is stalled, which may pass. Run dltop there for the line.
      - alert: TrainingGone
        expr: dltop_state{state="gone"} == 1
        labels:
          severity: warning
        annotations:
          summary: The job on {{ $labels.instance }} has ended, and how was not seen. Look at its log.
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
