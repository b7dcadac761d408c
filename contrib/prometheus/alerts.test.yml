# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - name: serve does not answer
    interval: 1m
    input_series:
      - { series: 'up{job="codis",instance="a"}', values: '0x20' }
      - { series: 'up{job="node",instance="b"}', values: '0x20' }
    alert_rule_test:
      - { alertname: CodisServeDown, eval_time: 1m }
      - alertname: CodisServeDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: codis, instance: a, severity: warning }
            exp_annotations:
              summary: a does not answer, so restarted proxies stay offline.
              action: systemctl status codis-admin-serve
  - name: the coordinator is lost
    interval: 1m
    input_series:
      - { series: 'codis_up{instance="a"}', values: '0x20' }
      - { series: 'codis_up{instance="b"}', values: '1x20' }
    alert_rule_test:
      - { alertname: CodisNotObserved, eval_time: 30s }
      - alertname: CodisNotObserved
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot observe the cluster.
              action: codis-admin status
  - name: the observation grows old
    interval: 1m
    input_series:
      - { series: 'codis_observed_timestamp_seconds{instance="a"}', values: '0x20' }
      - { series: 'codis_observed_timestamp_seconds{instance="b"}', values: '0+60x20' }
    alert_rule_test:
      - { alertname: CodisNotObserved, eval_time: 2m }
      - alertname: CodisNotObserved
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot observe the cluster.
              action: codis-admin status
  - name: a master with slots is down, and not a replica or an empty group
    interval: 1m
    input_series:
      - { series: 'codis_server_up{group="1",server="m1",role="master"}', values: '0x20' }
      - { series: 'codis_server_up{group="1",server="r1",role="replica"}', values: '0x20' }
      - { series: 'codis_server_up{group="2",server="m2",role="master"}', values: '0x20' }
      - { series: 'codis_group_slots{group="1"}', values: '1024x20' }
      - { series: 'codis_group_slots{group="2"}', values: '0x20' }
    alert_rule_test:
      - { alertname: CodisMasterDown, eval_time: 0s }
      - alertname: CodisMasterDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { group: '1', server: m1, role: master, severity: critical }
            exp_annotations:
              summary: m1, the master of group 1, does not serve.
              action: codis-admin check
  - name: slots stay locked
    interval: 1m
    input_series:
      - { series: 'codis_findings{code="proxy-locked",severity="problem"}', values: '2x20' }
      - { series: 'codis_findings{code="memory-high",severity="warning"}', values: '1x20' }
    alert_rule_test:
      - { alertname: CodisSlotsStalled, eval_time: 0s }
      - alertname: CodisSlotsStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: { code: proxy-locked, severity: critical }
            exp_annotations:
              summary: Proxies hold slots locked, and their clients wait.
              action: codis-admin check --fix
  - name: one proxy stays offline, and one only restarts
    interval: 1m
    input_series:
      - { series: 'codis_proxy_online{proxy="p1"}', values: '0x20' }
      - { series: 'codis_proxy_online{proxy="p2"}', values: '1 1 0 1 1' }
    alert_rule_test:
      - { alertname: CodisProxyOffline, eval_time: 30s }
      - alertname: CodisProxyOffline
        eval_time: 2m
        exp_alerts:
          - exp_labels: { proxy: p1, severity: critical }
            exp_annotations:
              summary: Proxy p1 serves no clients.
              action: codis-admin check
  - name: commands fail on one proxy
    interval: 1m
    input_series:
      - { series: 'codis_proxy_failures_total{proxy="p1"}', values: '0+50x20' }
      - { series: 'codis_proxy_commands_total{proxy="p1"}', values: '0+1000x20' }
      - { series: 'codis_proxy_failures_total{proxy="p2"}', values: '0+1x20' }
      - { series: 'codis_proxy_commands_total{proxy="p2"}', values: '0+1000x20' }
    alert_rule_test:
      - { alertname: CodisProxyFailures, eval_time: 2m }
      - alertname: CodisProxyFailures
        eval_time: 10m
        exp_alerts:
          - exp_labels: { proxy: p1, severity: warning }
            exp_annotations:
              summary: More than 1% of the commands on proxy p1 end with no reply.
              action: codis-admin proxy stats
  - name: a replica's link is down, and not after a cutover
    interval: 1m
    input_series:
      - { series: 'codis_replica_link_up{instance="a",group="1",server="r1"}', values: '0x20' }
      - { series: 'codis_replica_link_up{instance="b",group="1",server="r2"}', values: '0x20' }
      - { series: 'codis_cut_over{instance="b"}', values: '1x20' }
    alert_rule_test:
      - { alertname: CodisReplicaLinkDown, eval_time: 9m }
      - alertname: CodisReplicaLinkDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { instance: a, group: '1', server: r1, severity: warning }
            exp_annotations:
              summary: r1, a replica in group 1, gets no writes.
              action: codis-admin check
  - name: a master is nearly full, and one has no limit
    interval: 1m
    input_series:
      - { series: 'codis_server_memory_used_bytes{group="1",role="master"}', values: '95x20' }
      - { series: 'codis_server_memory_max_bytes{group="1",role="master"}', values: '100x20' }
      - { series: 'codis_server_memory_used_bytes{group="2",role="master"}', values: '95x20' }
      - { series: 'codis_server_memory_max_bytes{group="2",role="master"}', values: '0x20' }
    alert_rule_test:
      - { alertname: CodisMemoryHigh, eval_time: 9m }
      - alertname: CodisMemoryHigh
        eval_time: 11m
        exp_alerts:
          - exp_labels: { group: '1', role: master, severity: warning }
            exp_annotations:
              summary: Group 1 uses more than 90% of its maxmemory.
              action: codis-admin rebalance --by memory --dry-run
  - name: a move is interrupted, and one is stopped on purpose
    interval: 1m
    input_series:
      - { series: 'codis_move_state{state="interrupted"}', values: '1x20' }
      - { series: 'codis_move_state{state="stopped"}', values: '1x20' }
    alert_rule_test:
      - { alertname: CodisMoveInterrupted, eval_time: 4m }
      - alertname: CodisMoveInterrupted
        eval_time: 6m
        exp_alerts:
          - exp_labels: { state: interrupted, severity: warning }
            exp_annotations:
              summary: A move has ended before it was done.
              action: codis-admin move status
  - name: a problem lasts
    interval: 1m
    input_series:
      - { series: 'codis_problems{instance="a"}', values: '1x20' }
      - { series: 'codis_problems{instance="b"}', values: '0x20' }
    alert_rule_test:
      - { alertname: CodisProblems, eval_time: 14m }
      - alertname: CodisProblems
        eval_time: 16m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The cluster has had a problem for 15 minutes.
              action: codis-admin check
  - name: a long interval is no old observation
    interval: 30s
    input_series:
      - { series: 'codis_observed_timestamp_seconds{instance="a"}', values: '0x40' }
      - { series: 'codis_observation_interval_seconds{instance="a"}', values: '600x40' }
    alert_rule_test:
      - { alertname: CodisNotObserved, eval_time: 11m }
      - alertname: CodisNotObserved
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot observe the cluster.
              action: codis-admin status
  - name: one member of the coordinator dies, and then a second
    interval: 30s
    input_series:
      - { series: 'codis_coordinator_member_up{member="z1"}', values: '0x20' }
      - { series: 'codis_coordinator_member_up{member="z2"}', values: '1x5 0x14' }
      - { series: 'codis_coordinator_member_up{member="z3"}', values: '1x5 0x14' }
      - { series: 'codis_coordinator_quorum', values: '1x5 0x14' }
    alert_rule_test:
      - { alertname: CodisCoordinatorNoQuorum, eval_time: 1m }
      - alertname: CodisCoordinatorMemberDown
        eval_time: 1m
        exp_alerts:
          - exp_labels: { member: z1, severity: warning }
            exp_annotations:
              summary: Coordinator member z1 is down.
              action: codis-admin check
      - { alertname: CodisCoordinatorMemberDown, eval_time: 4m }
      - alertname: CodisCoordinatorNoQuorum
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No member of the coordinator serves, so no proxy can come online, and nothing can be changed.
              action: codis-admin check
  - name: a replica is dead, and alerts once
    interval: 30s
    input_series:
      - { series: 'codis_server_up{group="1",server="r1",role="replica"}', values: '0x40' }
      - { series: 'codis_replica_link_up{group="1",server="r1",role="replica"}', values: '0x40' }
      - { series: 'codis_server_up{group="1",server="m1",role="master"}', values: '0x40' }
    alert_rule_test:
      - alertname: CodisReplicaDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: { group: '1', server: r1, role: replica, severity: warning }
            exp_annotations:
              summary: r1, a replica in group 1, is dead or loading.
              action: codis-admin check
      - { alertname: CodisReplicaLinkDown, eval_time: 15m }
  - name: one sentinel of three dies, and then a second
    interval: 30s
    input_series:
      - { series: 'codis_sentinel_up{sentinel="s1"}', values: '0x20' }
      - { series: 'codis_sentinel_up{sentinel="s2"}', values: '1x5 0x14' }
      - { series: 'codis_sentinel_up{sentinel="s3"}', values: '1x20' }
    alert_rule_test:
      - alertname: CodisSentinelDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: { sentinel: s1, severity: warning }
            exp_annotations:
              summary: Sentinel s1 does not answer.
              action: codis-admin check
      - { alertname: CodisSentinelsNoMajority, eval_time: 2m }
      - alertname: CodisSentinelsNoMajority
        eval_time: 3m30s
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Half of the sentinels or more do not answer, so no master can be replaced.
              action: codis-admin check
  - name: a dead master gives error replies for half a minute, and no failures
    interval: 30s
    input_series:
      - { series: 'codis_proxy_errors_total{proxy="p1"}', values: '0x5 500x14' }
      - { series: 'codis_proxy_failures_total{proxy="p1"}', values: '0x20' }
      - { series: 'codis_proxy_commands_total{proxy="p1"}', values: '0+1000x20' }
      - { series: 'codis_proxy_errors_total{proxy="p2"}', values: '0+1x20' }
      - { series: 'codis_proxy_commands_total{proxy="p2"}', values: '0+1000x20' }
    alert_rule_test:
      - { alertname: CodisProxyErrors, eval_time: 2m }
      - alertname: CodisProxyErrors
        eval_time: 3m30s
        exp_alerts:
          - exp_labels: { proxy: p1, severity: warning }
            exp_annotations:
              summary: More than 1% of the commands on proxy p1 get an error reply.
              action: codis-admin proxy stats --duration 5s
      - { alertname: CodisProxyErrors, eval_time: 7m }
  - name: no proxy is registered
    interval: 30s
    input_series:
      - { series: 'codis_findings{code="no-proxy",severity="warning"}', values: '1x20' }
      - { series: 'codis_findings{code="single-proxy",severity="warning"}', values: '1x20' }
    alert_rule_test:
      - alertname: CodisNoProxy
        eval_time: 6m
        exp_alerts:
          - exp_labels: { code: no-proxy, severity: warning }
            exp_annotations:
              summary: No proxy is registered, so no client is served.
              action: codis-admin check
