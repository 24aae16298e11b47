# A query with no exp_samples must find nothing.
rule_files:
  - ../../dashboards/alerts.yml

tests:
  - name: jobs wait for 10 minutes
    interval: 1m
    input_series:
      - series: 'narc_wait_seconds{instance="a", target="t", scaleset="stuck"}'
        values: 0+60x20
      - series: 'narc_wait_seconds{instance="a", target="t", scaleset="moving"}'
        values: 300x20
    promql_expr_test:
      - expr: ALERTS{alertname="NarcJobsWaiting", alertstate="firing"}
        eval_time: 10m
      - expr: ALERTS{alertname="NarcJobsWaiting", alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcJobsWaiting", alertstate="firing", severity="warning", target="t", scaleset="stuck"}'
            value: 1

  - name: at max through a dip and a change of leader
    interval: 1m
    input_series:
      - series: 'narc_wait_cause{instance="a", target="t", scaleset="full", cause="at_max"}'
        values: 1x10 stale 1x5 stale
      - series: 'narc_wait_cause{instance="b", target="t", scaleset="full", cause="at_max"}'
        values: _x18 1x30
      - series: 'narc_wait_cause{instance="a", target="t", scaleset="brief", cause="at_max"}'
        values: 1x10 stale
      - series: 'narc_wait_cause{instance="a", target="t", scaleset="booting", cause="starting"}'
        values: 1x50
    promql_expr_test:
      - expr: ALERTS{alertname="NarcAtMax", alertstate="firing"}
        eval_time: 25m
      - expr: ALERTS{alertname="NarcAtMax", alertstate="firing"}
        eval_time: 35m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcAtMax", alertstate="firing", severity="warning", target="t", scaleset="full"}'
            value: 1

  - name: launches fail at dispatch or at boot
    interval: 1m
    input_series:
      - series: 'narc_dispatch_failures_total{instance="a", target="t", scaleset="refused"}'
        values: 0x5 0+1x20
      - series: 'narc_runner_endings_total{instance="a", target="t", scaleset="refused", reason="failed_to_start"}'
        values: 0x25
      - series: 'narc_dispatch_failures_total{instance="a", target="t", scaleset="once"}'
        values: 0x5 1x20
      - series: 'narc_runner_endings_total{instance="a", target="t", scaleset="once", reason="failed_to_start"}'
        values: 0x25
      - series: 'narc_runner_endings_total{instance="a", target="t", scaleset="once", reason="completed"}'
        values: 0+9x25
      - series: 'narc_dispatch_failures_total{instance="a", target="t", scaleset="broken"}'
        values: 0x25
      - series: 'narc_runner_endings_total{instance="a", target="t", scaleset="broken", reason="start_timeout"}'
        values: 0x5 0+1x20
    promql_expr_test:
      - expr: ALERTS{alertname="NarcLaunchesFailing", alertstate="firing"}
        eval_time: 5m
      - expr: ALERTS{alertname="NarcLaunchesFailing", alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcLaunchesFailing", alertstate="firing", severity="warning", target="t", scaleset="refused"}'
            value: 1
          - labels: 'ALERTS{alertname="NarcLaunchesFailing", alertstate="firing", severity="warning", target="t", scaleset="broken"}'
            value: 1

  - name: a scale set is out of touch
    interval: 1m
    input_series:
      - series: 'narc_scaleset_healthy{instance="a", target="t", scaleset="cut"}'
        values: 1x2 0x10
      - series: 'narc_scaleset_healthy{instance="a", target="t", scaleset="blip"}'
        values: 1x2 0 1x10
    promql_expr_test:
      - expr: ALERTS{alertname="NarcScaleSetUnhealthy", alertstate="firing"}
        eval_time: 5m
      - expr: ALERTS{alertname="NarcScaleSetUnhealthy", alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcScaleSetUnhealthy", alertstate="firing", severity="critical", target="t", scaleset="cut"}'
            value: 1

  - name: a handover, then only standbys, then no replica
    interval: 1m
    input_series:
      - series: 'narc_leader{instance="a", job="narc"}'
        values: 1x4 0x15 stale
      - series: 'narc_leader{instance="b", job="narc"}'
        values: 0x5 1x4 0x9 stale
    promql_expr_test:
      - expr: ALERTS{alertname="NarcNoLeader", alertstate="firing"}
        eval_time: 9m
      - expr: ALERTS{alertname="NarcNoLeader", alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcNoLeader", alertstate="firing", severity="critical", job="narc"}'
            value: 1
      - expr: ALERTS{alertname="NarcNoLeader", alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcNoLeader", alertstate="firing", severity="critical"}'
            value: 1

  - name: a reload is refused
    interval: 1m
    input_series:
      - series: 'narc_config_ok{instance="a"}'
        values: 1x2 0x10
    promql_expr_test:
      - expr: ALERTS{alertname="NarcReloadRefused", alertstate="firing"}
        eval_time: 2m
      - expr: ALERTS{alertname="NarcReloadRefused", alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: 'ALERTS{alertname="NarcReloadRefused", alertstate="firing", severity="warning"}'
            value: 1
