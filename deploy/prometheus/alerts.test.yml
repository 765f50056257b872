# Each alert fires when it should, and is quiet in the nearest case where it should not.
rule_files: [alerts.yml]

tests:
  - name: a restart is quiet, and a process that stays away is not
    interval: 1m
    input_series:
      - { series: 'up{job="worker"}', values: "1 0 1 1 0x10" }
      - { series: 'up{job="other"}', values: "0x14" }
    alert_rule_test:
      - { eval_time: 3m, alertname: EvomeshProcessDown }
      - eval_time: 7m
        alertname: EvomeshProcessDown
        exp_alerts:
          - exp_labels: { job: worker, severity: critical }
            exp_annotations: { summary: "worker does not answer. Read its log, and start it again." }

  - name: health
    interval: 1m
    input_series:
      - { series: 'evomesh_health{job="a", status="unhealthy"}', values: "0 1x20" }
      - { series: 'evomesh_health{job="b", status="degraded"}', values: "0 1x20" }
      - { series: 'evomesh_health{job="c", status="ok"}', values: "1x21" }
    alert_rule_test:
      - { eval_time: 2m, alertname: EvomeshUnhealthy }
      - { eval_time: 10m, alertname: EvomeshDegraded }
      - eval_time: 4m
        alertname: EvomeshUnhealthy
        exp_alerts:
          - exp_labels: { job: a, status: unhealthy, severity: critical }
            exp_annotations: { summary: "a lacks its broker or its database. Run `evomesh doctor`." }
      - eval_time: 17m
        alertname: EvomeshDegraded
        exp_alerts:
          - exp_labels: { job: b, status: degraded, severity: warning }
            exp_annotations: { summary: "b is degraded. Its /healthz says why." }

  - name: a backlog that stays, and not one that shrinks
    interval: 1m
    input_series:
      - { series: 'evomesh_consumer_lag_events{job="a", subject="stuck"}', values: "3x12" }
      - { series: 'evomesh_consumer_lag_events{job="a", subject="draining"}', values: "9000-500x12" }
      - { series: 'evomesh_consumer_lag_events{job="a", subject="idle"}', values: "0x12" }
    alert_rule_test:
      - { eval_time: 5m, alertname: EvomeshConsumerStuck }
      - eval_time: 10m
        alertname: EvomeshConsumerStuck
        exp_alerts:
          - exp_labels: { job: a, subject: stuck, severity: critical }
            exp_annotations: { summary: "a does not keep up with stuck. Read its log." }

  - name: what waits for too long
    interval: 1m
    input_series:
      - { series: 'evomesh_outbox_age_seconds{job="a"}', values: "0+60x70" }
      - { series: 'evomesh_worker_progress_age_seconds{instance="w"}', values: "0+60x70" }
      - { series: evomesh_pending_publication_age_seconds, values: "0+60x70" }
    alert_rule_test:
      - { eval_time: 5m, alertname: EvomeshOutboxStuck }
      - { eval_time: 30m, alertname: EvomeshRunStalled }
      - { eval_time: 60m, alertname: EvomeshPublicationStuck }
      - eval_time: 6m
        alertname: EvomeshOutboxStuck
        exp_alerts:
          - exp_labels: { job: a, severity: critical }
            exp_annotations: { summary: "An event of a has waited over 5 minutes for the broker. Its /healthz says why." }
      - eval_time: 31m
        alertname: EvomeshRunStalled
        exp_alerts:
          - exp_labels: { instance: w, severity: warning }
            exp_annotations: { summary: "The run on w has recorded nothing for 30 minutes. The dashboard shows its phase." }
      - eval_time: 61m
        alertname: EvomeshPublicationStuck
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "A publication has waited for over an hour. The dashboard's publications say why." }

  - name: one failure is told for a while, and a restart is none
    interval: 1m
    input_series:
      - { series: 'evomesh_events_received_total{subject="s", outcome="rejected"}', values: "4 4 0 0 1x20" }
      - { series: 'evomesh_events_received_total{subject="t", outcome="handled"}', values: "0+5x24" }
      - { series: 'evomesh_events_sent_total{subject="agentgym.train.failed.v1"}', values: "4 4 0 0 1x20" }
      - { series: 'evomesh_publications_total{outcome="failed"}', values: "4 4 0 0 1x20" }
    alert_rule_test:
      - { eval_time: 3m, alertname: EvomeshEventsRejected }
      - { eval_time: 3m, alertname: EvomeshRunFailed }
      - { eval_time: 3m, alertname: EvomeshPublicationFailed }
      - { eval_time: 22m, alertname: EvomeshRunFailed }
      - eval_time: 5m
        alertname: EvomeshEventsRejected
        exp_alerts:
          - exp_labels: { subject: s, severity: warning }
            exp_annotations: { summary: "A message on s was rejected. See `evomesh events rejected`." }
      - eval_time: 5m
        alertname: EvomeshRunFailed
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "A run has failed. See `evomesh runs --status failed`." }
      - eval_time: 5m
        alertname: EvomeshPublicationFailed
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "A publication has failed. Mend its cause, and run `evomesh publish RUN`." }

  - name: a queue behind a busy worker, then with nothing that trains, then a run whose worker is gone
    interval: 1m
    input_series:
      - { series: 'evomesh_runs{status="pending"}', values: "5x39 0x19" }
      - { series: 'evomesh_runs{status="running"}', values: "1x19 0x15 1x23" }
      - { series: evomesh_workers, values: "1x39 0x19" }
    alert_rule_test:
      - { eval_time: 19m, alertname: EvomeshQueueStuck }
      - { eval_time: 38m, alertname: EvomeshQueueStuck }
      - eval_time: 32m
        alertname: EvomeshQueueStuck
        exp_alerts: &queue
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Runs wait, and none trains. `evomesh show RUN` says what for." }
      - { eval_time: 52m, alertname: EvomeshQueueStuck, exp_alerts: *queue }

  - name: a few faults, and then many
    interval: 1m
    input_series:
      - { series: 'evomesh_episodes_total{split="train"}', values: "0+100x50" }
      - { series: evomesh_episode_errors_total, values: "0+10x20 260+60x29" }
    alert_rule_test:
      - { eval_time: 20m, alertname: EvomeshEpisodesFailing }
      - eval_time: 40m
        alertname: EvomeshEpisodesFailing
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Over a quarter of the episodes end in an error. Look at the environment, or the agent." }

  - name: a short dip, a lasting fall, a promotion that waits, and dropped calls
    interval: 1m
    input_series:
      - { series: 'evomesh_live_score_fallen{environment="support"}', values: "1x5 0x9 1x60" }
      - { series: 'evomesh_canary_awaits_approval{environment="support"}', values: "1x75" }
      - { series: 'evomesh_recorded_calls_total{outcome="dropped"}', values: "0x20 3x54" }
    alert_rule_test:
      - { eval_time: 12m, alertname: EvomeshLiveScoreFallen }
      - { eval_time: 50m, alertname: EvomeshPromotionWaits }
      - { eval_time: 50m, alertname: EvomeshCallsDropped }
      - eval_time: 30m
        alertname: EvomeshLiveScoreFallen
        exp_alerts:
          - exp_labels: { severity: warning, environment: support }
            exp_annotations: { summary: "Users rate support lower than before. Its page has the worst calls." }
      - eval_time: 65m
        alertname: EvomeshPromotionWaits
        exp_alerts:
          - exp_labels: { severity: warning, environment: support }
            exp_annotations: { summary: "A canary waits for `evomesh champions support --approve`." }
      - eval_time: 25m
        alertname: EvomeshCallsDropped
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Calls were not recorded. Read the coordinator's log, and check its database." }
