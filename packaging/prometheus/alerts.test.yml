# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: maintenance, a drain on time, a backend without an agent and noise alert nobody
    interval: 1m
    input_series:
      - { series: 'lodestone_ready{instance="lb1"}', values: 0x30 }
      - { series: 'lodestone_withdrawn{instance="lb1"}', values: 1x30 }
      - { series: 'lodestone_backend_flows{pool="web", backend="b1"}', values: 9x30 }
      - { series: 'lodestone_backend_state{pool="web", backend="b1", state="draining"}', values: 1x30 }
      - { series: 'lodestone_backend_up{pool="web", backend="b2"}', values: 1x30 }
      - { series: 'lodestone_agent_state{pool="web", backend="b2", state="none"}', values: 1x30 }
      - { series: 'lodestone_packets_total{verdict="dropped", reason="malformed"}', values: 0+6000x30 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: [] }

  - name: faults alert
    interval: 1m
    input_series:
      - { series: 'lodestone_ready{instance="lb1"}', values: 0x30 }
      - { series: 'lodestone_withdrawn{instance="lb1"}', values: 0x30 }
      - { series: 'lodestone_pool_fail_open{pool="web"}', values: 1x30 }
      - { series: 'lodestone_backend_flows{pool="web", backend="b1"}', values: 9x30 }
      - { series: 'lodestone_backend_state{pool="web", backend="b1", state="drained"}', values: 1x30 }
      - { series: 'lodestone_backend_up{pool="web", backend="b2"}', values: 1x30 }
      - { series: 'lodestone_agent_state{pool="web", backend="b2", state="silent"}', values: 1x30 }
      - { series: 'lodestone_packets_total{verdict="dropped", reason="no_road"}', values: 0+6000x30 }
      - { series: 'lodestone_http_responses_total{site="shop", route="0", code="2xx"}', values: 0+90x30 }
      - { series: 'lodestone_http_responses_total{site="shop", route="0", code="5xx"}', values: 0+10x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="LodestoneNotReady"}', value: 1 }
          - { labels: '{alertname="LodestonePoolFailsOpen"}', value: 1 }
          - { labels: '{alertname="LodestoneDrainOverdue"}', value: 1 }
          - { labels: '{alertname="LodestoneAgentsLost"}', value: 1 }
          - { labels: '{alertname="LodestoneDropsPackets"}', value: 1 }
          - { labels: '{alertname="LodestoneHttpErrors"}', value: 1 }
