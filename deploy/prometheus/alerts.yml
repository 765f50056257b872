# `promtool test rules alerts.test.yml` tests these. Only the first depends on the jobs' names.
groups:
  - name: evomesh
    rules:
      - alert: EvomeshProcessDown
        expr: up{job=~"evo-controller|rl-coordinator|hf-publisher|inference-server|worker"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} does not answer. Read its log, and start it again."

      - alert: EvomeshUnhealthy
        expr: evomesh_health{status="unhealthy"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} lacks its broker or its database. Run `evomesh doctor`."

      - alert: EvomeshDegraded
        expr: evomesh_health{status="degraded"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} is degraded. Its /healthz says why."

      # A backlog that shrinks is only work.
      - alert: EvomeshConsumerStuck
        expr: evomesh_consumer_lag_events > 0 and evomesh_consumer_lag_events >= evomesh_consumer_lag_events offset 2m
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} does not keep up with {{ $labels.subject }}. Read its log."

      - alert: EvomeshOutboxStuck
        expr: evomesh_outbox_age_seconds > 300
        labels: { severity: critical }
        annotations:
          summary: "An event of {{ $labels.job }} has waited over 5 minutes for the broker. Its /healthz says why."

      - alert: EvomeshEventsRejected
        expr: sum by (subject) (increase(evomesh_events_received_total{outcome="rejected"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A message on {{ $labels.subject }} was rejected. See `evomesh events rejected`."

      # Runs that wait behind others are only a queue.
      - alert: EvomeshQueueStuck
        expr: >-
          sum(evomesh_runs{status="pending"}) > 0
          and (sum(evomesh_runs{status="running"}) == 0)
          or sum(evomesh_runs{status=~"pending|running"}) > 0 and sum(evomesh_workers) == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "Runs wait, and none trains. `evomesh show RUN` says what for."

      - alert: EvomeshRunStalled
        expr: evomesh_worker_progress_age_seconds > 1800
        labels: { severity: warning }
        annotations:
          summary: "The run on {{ $labels.instance }} has recorded nothing for 30 minutes. The dashboard shows its phase."

      - alert: EvomeshRunFailed
        expr: sum(increase(evomesh_events_sent_total{subject="agentgym.train.failed.v1"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A run has failed. See `evomesh runs --status failed`."

      - alert: EvomeshEpisodesFailing
        expr: sum(increase(evomesh_episode_errors_total[15m])) > 0.25 * sum(increase(evomesh_episodes_total[15m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over a quarter of the episodes end in an error. Look at the environment, or the agent."

      - alert: EvomeshPublicationStuck
        expr: evomesh_pending_publication_age_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "A publication has waited for over an hour. The dashboard's publications say why."

      - alert: EvomeshPublicationFailed
        expr: sum(increase(evomesh_publications_total{outcome="failed"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A publication has failed. Mend its cause, and run `evomesh publish RUN`."

      - alert: EvomeshLiveScoreFallen
        expr: evomesh_live_score_fallen == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Users rate {{ $labels.environment }} lower than before. Its page has the worst calls."

      - alert: EvomeshPromotionWaits
        expr: evomesh_canary_awaits_approval == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A canary waits for `evomesh champions {{ $labels.environment }} --approve`."

      - alert: EvomeshCallsDropped
        expr: sum(increase(evomesh_recorded_calls_total{outcome="dropped"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Calls were not recorded. Read the coordinator's log, and check its database."
