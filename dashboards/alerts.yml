# Prometheus alert rules for narc. Only the leader reports scale sets, so each rule drops `instance`: a change of
# leader then neither resolves an alert nor starts its clock again.
groups:
  - name: narc
    rules:
      - alert: NarcJobsWaiting
        expr: max without (instance) (narc_wait_seconds) > 600
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Jobs wait for {{ $labels.scaleset }} at {{ $labels.target }}, and none has started for 10 minutes.
          description: Run `narc status`, which says why.

      - alert: NarcAtMax
        # Over a window, because a full scale set dips below max each time a job ends.
        expr: max without (instance, cause) (max_over_time(narc_wait_cause{cause="at_max"}[2m]))
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.scaleset }} at {{ $labels.target }} has been at max for 30 minutes."
          description: Raise its max, if the cluster has room.

      - alert: NarcLaunchesFailing
        expr: |
          sum without (instance, reason) (
            increase(narc_runner_endings_total{reason=~"failed_to_start|start_timeout"}[15m])
          )
          + sum without (instance) (increase(narc_dispatch_failures_total[15m]))
          >= 3
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Runners of {{ $labels.scaleset }} at {{ $labels.target }} fail to launch or to come online.
          description: Run `narc status` for the last failure, and `narc doctor --probe` to repeat it.

      - alert: NarcScaleSetUnhealthy
        expr: max without (instance) (narc_scaleset_healthy) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.scaleset }} at {{ $labels.target }} cannot launch runners."
          description: It is out of touch with the forge or Nomad, or its runner job is unusable. Run `narc doctor`.

      - alert: NarcNoLeader
        expr: max without (instance) (narc_leader) == 0 or absent(narc_leader)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of narc leads, so no runner is launched.
          description: Running jobs carry on. Run `narc doctor`.

      - alert: NarcReloadRefused
        expr: min without (instance) (narc_config_ok) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: narc refused a new configuration, and still runs the old one.
          description: Run `narc status`, which shows the error.
