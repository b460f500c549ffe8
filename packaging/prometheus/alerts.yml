# Alert rules for Prometheus. The first takes the scrape job to be named "lodestone".
groups:
  - name: lodestone
    rules:
      - alert: LodestoneDown
        expr: up{job="lodestone"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No daemon answers on {{ $labels.instance }}"
          description: "Forwarding may go on, but without health checks. Run `lodestone events` there."

      - alert: LodestoneStuck
        expr: lodestone_responding == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The daemon on {{ $labels.instance }} is stuck"
          description: "Health changes do not reach forwarding. Look at its disk and its log."

      - alert: LodestoneBehind
        expr: lodestone_behind == 1 or lodestone_attached == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Forwarding on {{ $labels.instance }} does not follow the daemon"
          description: "`lodestone status` says why."

      - alert: LodestoneNotReady
        expr: lodestone_ready == 0 unless lodestone_withdrawn == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve all that it should"
          description: "`lodestone ready` says why."

      - alert: LodestonePoolUnavailable
        expr: lodestone_pool_unavailable == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No backend of pool {{ $labels.pool }} takes new flows"
          description: "`lodestone status {{ $labels.pool }}` says why."

      - alert: LodestonePoolFailsOpen
        expr: lodestone_pool_fail_open == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Every backend of pool {{ $labels.pool }} fails its check"
          description: "They get traffic all the same. Either they or the check are broken."

      - alert: LodestonePoolOnBackups
        expr: lodestone_pool_on_backups == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} runs on its backups"
          description: "`lodestone status {{ $labels.pool }}` says why."

      - alert: LodestoneBackendsDown
        expr: lodestone_pool_backends{state="down"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} down in pool {{ $labels.pool }}"
          description: "`lodestone status {{ $labels.pool }}` says why."

      - alert: LodestoneDrainOverdue
        expr: lodestone_backend_flows > 0 and ignoring (state) lodestone_backend_state{state="drained"}
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} still has flows after its drain's deadline"
          description: "Stopping it would break them."

      - alert: LodestoneAgentsLost
        expr: |
          count without (backend, state) (
            lodestone_agent_state{state=~"silent|stopped"} and ignoring (state) lodestone_backend_up == 1
          )
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} in pool {{ $labels.pool }} serve, but their agents do not report"
          description: "A failover during a change could break their connections. Run `lodestone doctor` there."

      # The reasons left out are those that any host on the internet can cause.
      - alert: LodestoneDropsPackets
        expr: |
          sum without (verdict) (rate(lodestone_packets_total{verdict="dropped", reason!~"malformed|stranger|nat_unknown|not_serving|no_holder"}[5m])) > 1
          or rate(lodestone_slow_path_dropped_packets_total[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops packets as {{ $labels.reason }}"
          description: "`lodestone status` explains each reason."

      - alert: LodestoneHttpErrors
        expr: |
          sum without (route, code) (rate(lodestone_http_responses_total{code="5xx"}[5m]))
          / sum without (route, code) (rate(lodestone_http_responses_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Site {{ $labels.site }} answers {{ $value | humanizePercentage }} with 5xx"
          description: "`lodestone --tier proxy status` shows the routes and backends."

      - alert: LodestoneReloadRefused
        expr: lodestone_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config file"
          description: "The old config runs on, but a restart may fail. `lodestone events` says why."

      - alert: LodestoneFleetDiffers
        expr: lodestone_fleet_agrees == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} differs from its fleet, or has lost etcd"
          description: "`lodestone status` says how."

      - alert: LodestoneWarns
        expr: lodestone_warnings > 0 or lodestone_pool_warnings > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a lasting warning"
          description: "`lodestone status` shows it."

      - alert: LodestoneLeftWithdrawn
        expr: lodestone_withdrawn == 1
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is still withdrawn"
          description: "Run `lodestone announce` when its maintenance is over."
