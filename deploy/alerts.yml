# Example Prometheus rules for ondue. Every daemon reports the whole queue's gauges, hence the `max`.
groups:
  - name: ondue
    rules:
      - alert: OndueDown
        expr: absent(ondue_queue_up) or max by (queue) (ondue_queue_up) == 0
        for: 1m
        annotations:
          summary: No daemon reaches the Redis of the queue {{ $labels.queue }}
      - alert: OndueTasksWaiting
        expr: max by (queue, executor) (ondue_oldest_due_seconds) > 300
        for: 5m
        annotations:
          summary: Due tasks of {{ $labels.executor }} have not started; `ondue stats` says why
      - alert: OndueLate
        expr: histogram_quantile(0.99, sum by (executor, le) (rate(ondue_lateness_seconds_bucket[5m]))) > 1
        for: 10m
        annotations:
          summary: Tasks of {{ $labels.executor }} start over a second late
      - alert: OndueTasksDying
        expr: delta((max by (queue, executor) (ondue_tasks{state="dead"}))[15m:]) > 0
        annotations:
          summary: Tasks of {{ $labels.executor }} are dead; see `ondue list --state dead`
      - alert: OndueAttemptsFailing
        expr: |
          sum by (executor) (rate(ondue_attempts_total{outcome=~"retry|fail|trap|timeout"}[10m]))
            / sum by (executor) (rate(ondue_attempts_total[10m])) > 0.25
        for: 10m
        annotations:
          summary: Over a quarter of the attempts of {{ $labels.executor }} fail
      - alert: OnduePluginBroken
        expr: ondue_plugin_broken == 1
        for: 2m
        annotations:
          summary: The files of {{ $labels.executor }} do not load; see `ondue plugins`
      - alert: OndueLogDropped
        expr: increase(ondue_dropped_log_lines_total[15m]) > 0
        annotations:
          summary: The log of {{ $labels.instance }} is not being read, and lines are dropped
      - alert: OndueLeasesLost
        expr: sum by (queue) (increase(ondue_lost_leases_total[15m])) > 0
        annotations:
          summary: A daemon of the queue {{ $labels.queue }} died or lost touch with Redis
      - alert: OndueOutboxBehind
        expr: max by (queue) (ondue_outbox_lag_seconds) > 60
        for: 2m
        annotations:
          summary: Rows of the outbox for {{ $labels.queue }} have waited for over a minute; see `ondue stats`
      - alert: OndueOutboxDown
        expr: max by (queue) (ondue_outbox_up) == 0
        for: 2m
        annotations:
          summary: The outbox of {{ $labels.queue }} is not being relayed; `ondue stats` says why
      - alert: OndueOutboxRowsStranded
        expr: max(ondue_outbox_stranded_rows) > 0
        for: 5m
        annotations:
          summary: The outbox has rows for a queue that no daemon seems to relay; `ondue stats` names it
