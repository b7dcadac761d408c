# Alerts on the metrics of `codis-admin serve`. They expect the scrape job's name to start with "codis".
groups:
  - name: codis
    rules:
      - alert: CodisServeDown
        expr: up{job=~"codis.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} does not answer, so restarted proxies stay offline.'
          action: systemctl status codis-admin-serve
      - alert: CodisNotObserved
        expr: >-
          codis_up == 0 or time() - codis_observed_timestamp_seconds
          > 120 + (codis_observation_interval_seconds or codis_observed_timestamp_seconds * 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.instance }} cannot observe the cluster.'
          action: codis-admin status
      - alert: CodisCoordinatorNoQuorum
        expr: codis_coordinator_quorum == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: No member of the coordinator serves, so no proxy can come online, and nothing can be changed.
          action: codis-admin check
      - alert: CodisCoordinatorMemberDown
        expr: codis_coordinator_member_up == 0 unless on (instance) codis_coordinator_quorum == 0
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: Coordinator member {{ $labels.member }} is down.
          action: codis-admin check
      - alert: CodisMasterDown
        expr: codis_server_up{role="master"} == 0 and on (instance, group) codis_group_slots > 0 unless on (instance) codis_cut_over == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.server }}, the master of group {{ $labels.group }}, does not serve.'
          action: codis-admin check
      - alert: CodisReplicaDown
        expr: codis_server_up{role="replica"} == 0 unless on (instance) codis_cut_over == 1
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.server }}, a replica in group {{ $labels.group }}, is dead or loading.'
          action: codis-admin check
      - alert: CodisSentinelDown
        expr: codis_sentinel_up == 0 unless on (instance) codis_cut_over == 1
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: Sentinel {{ $labels.sentinel }} does not answer.
          action: codis-admin check
      - alert: CodisSentinelsNoMajority
        expr: avg without (sentinel) (codis_sentinel_up) <= 0.5 unless on (instance) codis_cut_over == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: Half of the sentinels or more do not answer, so no master can be replaced.
          action: codis-admin check
      - alert: CodisSlotsStalled
        expr: codis_findings{code="proxy-locked"} > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: Proxies hold slots locked, and their clients wait.
          action: codis-admin check --fix
      - alert: CodisProxyOffline
        expr: codis_proxy_online == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Proxy {{ $labels.proxy }} serves no clients.
          action: codis-admin check
      - alert: CodisNoProxy
        expr: codis_findings{code="no-proxy"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No proxy is registered, so no client is served.
          action: codis-admin check
      - alert: CodisProxyErrors
        expr: rate(codis_proxy_errors_total[2m]) / rate(codis_proxy_commands_total[2m]) > 0.01
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: More than 1% of the commands on proxy {{ $labels.proxy }} get an error reply.
          action: codis-admin proxy stats --duration 5s
      - alert: CodisProxyFailures
        expr: rate(codis_proxy_failures_total[5m]) / rate(codis_proxy_commands_total[5m]) > 0.01
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: More than 1% of the commands on proxy {{ $labels.proxy }} end with no reply.
          action: codis-admin proxy stats
      - alert: CodisReplicaLinkDown
        expr: codis_replica_link_up == 0 unless codis_server_up == 0 unless on (instance) codis_cut_over == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.server }}, a replica in group {{ $labels.group }}, gets no writes.'
          action: codis-admin check
      - alert: CodisMemoryHigh
        expr: codis_server_memory_used_bytes{role="master"} / (codis_server_memory_max_bytes > 0) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Group {{ $labels.group }} uses more than 90% of its maxmemory.
          action: codis-admin rebalance --by memory --dry-run
      - alert: CodisMoveInterrupted
        expr: codis_move_state{state="interrupted"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A move has ended before it was done.
          action: codis-admin move status
      - alert: CodisProblems
        expr: codis_problems > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The cluster has had a problem for 15 minutes.
          action: codis-admin check
