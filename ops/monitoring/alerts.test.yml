# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: PollerDead
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="poller_dead"}', values: 0 0 1x2 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x6 }
    alert_rule_test:
      - { alertname: StreamsPollerDead, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsPollerDead
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: no poll is finishing"
              runbook: docs/runbook.md#streamspollerdead
      - { alertname: StreamsPollerDead, eval_time: 5m, exp_alerts: [] }

  - name: LedgerBehind
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="ledger_behind"}', values: 0 0 1x2 0 0 }
    alert_rule_test:
      - { alertname: StreamsLedgerBehind, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsLedgerBehind
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: its ledger lacks deltas that were written to it"
              runbook: docs/runbook.md#streamsledgerbehind

  - name: ClockWrong
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="clock_wrong"}', values: 0 0 1x2 0 0 }
    alert_rule_test:
      - { alertname: StreamsClockWrong, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsClockWrong
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: a poll is dated in the future"
              runbook: docs/runbook.md#streamsclockwrong

  - name: DocumentAltered
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="document_altered"}', values: 0 0 1x2 0 0 }
    alert_rule_test:
      - { alertname: StreamsDocumentAltered, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsDocumentAltered
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: a stored document was altered or removed"
              runbook: docs/runbook.md#streamsdocumentaltered

  - name: ServiceFailed
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="service_failed"}', values: 0 0 1x2 0 0 }
    alert_rule_test:
      - { alertname: StreamsServiceFailed, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsServiceFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: one of its services has failed"
              runbook: docs/runbook.md#streamsservicefailed

  - name: FeedFileBroken
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="feed_file_broken"}', values: 0 0 1x10 0 0 }
    alert_rule_test:
      - { alertname: StreamsFeedFileBroken, eval_time: 11m, exp_alerts: [] }
      - alertname: StreamsFeedFileBroken
        eval_time: 12m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: its feed file cannot be used"
              runbook: docs/runbook.md#streamsfeedfilebroken

  - name: ChangesHeldBack
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="changes_held_back"}', values: 0 0 1x5 0 0 }
    alert_rule_test:
      - { alertname: StreamsChangesHeldBack, eval_time: 6m, exp_alerts: [] }
      - alertname: StreamsChangesHeldBack
        eval_time: 7m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: a poll is held back, and nothing is published"
              runbook: docs/runbook.md#streamschangesheldback

  - name: ServerDown
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="server_down"}', values: 0 0 1x2 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x6 }
    alert_rule_test:
      - { alertname: StreamsServerDown, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsServerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: Kafka, Redis or the ledger does not answer"
              runbook: docs/runbook.md#streamsserverdown
      - { alertname: StreamsServerDown, eval_time: 5m, exp_alerts: [] }

  - name: ConsumerStopped
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="consumer_stopped"}', values: 0 0 1x5 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x9 }
    alert_rule_test:
      - { alertname: StreamsConsumerStopped, eval_time: 6m, exp_alerts: [] }
      - alertname: StreamsConsumerStopped
        eval_time: 7m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: rows wait for a group with no members"
              lag: ""
              runbook: docs/runbook.md#streamsconsumerstopped
      - { alertname: StreamsConsumerStopped, eval_time: 8m, exp_alerts: [] }

  - name: ConsumerStuck
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="consumer_stuck"}', values: 0 0 1x5 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x9 }
    alert_rule_test:
      - { alertname: StreamsConsumerStuck, eval_time: 6m, exp_alerts: [] }
      - alertname: StreamsConsumerStuck
        eval_time: 7m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: a running group does not move"
              lag: ""
              runbook: docs/runbook.md#streamsconsumerstuck
      - { alertname: StreamsConsumerStuck, eval_time: 8m, exp_alerts: [] }

  - name: SinkFailing
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="sink_failing"}', values: 0 0 1x5 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x9 }
    alert_rule_test:
      - { alertname: StreamsSinkFailing, eval_time: 6m, exp_alerts: [] }
      - alertname: StreamsSinkFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: a sink cannot deliver"
              runbook: docs/runbook.md#streamssinkfailing
      - { alertname: StreamsSinkFailing, eval_time: 8m, exp_alerts: [] }

  - name: DeadLetters
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="dead_letters"}', values: 0 0 1x5 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x9 }
    alert_rule_test:
      - { alertname: StreamsDeadLetters, eval_time: 6m, exp_alerts: [] }
      - alertname: StreamsDeadLetters
        eval_time: 7m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: a sink has dead letters"
              runbook: docs/runbook.md#streamsdeadletters
      - { alertname: StreamsDeadLetters, eval_time: 8m, exp_alerts: [] }

  - name: RetentionNear
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="retention_near"}', values: 0 0 1x2 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x6 }
    alert_rule_test:
      - { alertname: StreamsRetentionNear, eval_time: 3m, exp_alerts: [] }
      - alertname: StreamsRetentionNear
        eval_time: 4m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: retention is about to remove unread messages"
              lag: ""
              runbook: docs/runbook.md#streamsretentionnear
      - { alertname: StreamsRetentionNear, eval_time: 5m, exp_alerts: [] }

  - name: SnapshotsLost
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="snapshots_lost"}', values: 0 0 1 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x4 }
    alert_rule_test:
      - { alertname: StreamsSnapshotsLost, eval_time: 1m, exp_alerts: [] }
      - alertname: StreamsSnapshotsLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: snapshots expired unread"
              runbook: docs/runbook.md#streamssnapshotslost
      - { alertname: StreamsSnapshotsLost, eval_time: 3m, exp_alerts: [] }

  - name: FeedCannotRun
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="wrong_settings"}', values: 0 0 1x10 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x14 }
    alert_rule_test:
      - { alertname: StreamsFeedCannotRun, eval_time: 11m, exp_alerts: [] }
      - alertname: StreamsFeedCannotRun
        eval_time: 12m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: it has never run, or its settings do not fit"
              runbook: docs/runbook.md#streamsfeedcannotrun
      - { alertname: StreamsFeedCannotRun, eval_time: 13m, exp_alerts: [] }

  - name: LagGrowing
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="lag_growing"}', values: 0 0 1x15 0 0 }
      - { series: 'streams_lag_rows{feed="a",group="g",topic="t",partition="0"}', values: 2000x19 }
      - { series: 'streams_lag_rows{feed="a",group="g",topic="t",partition="1"}', values: 3000x19 }
      - { series: 'streams_lag_seconds{feed="a",group="g",topic="t",partition="0"}', values: 900x19 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x19 }
    alert_rule_test:
      - { alertname: StreamsLagGrowing, eval_time: 16m, exp_alerts: [] }
      - alertname: StreamsLagGrowing
        eval_time: 17m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: a group falls further behind"
              lag: "5000 rows wait, the oldest for 900 s"
              runbook: docs/runbook.md#streamslaggrowing
      - { alertname: StreamsLagGrowing, eval_time: 18m, exp_alerts: [] }

  - name: PollsFailing
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="poll_failed"}', values: 0 0 1x15 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x19 }
    alert_rule_test:
      - { alertname: StreamsPollsFailing, eval_time: 16m, exp_alerts: [] }
      - alertname: StreamsPollsFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: polls fail"
              runbook: docs/runbook.md#streamspollsfailing
      - { alertname: StreamsPollsFailing, eval_time: 18m, exp_alerts: [] }

  - name: DeletesWithheld
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="deletes_withheld"}', values: 0 0 1x15 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x19 }
    alert_rule_test:
      - { alertname: StreamsDeletesWithheld, eval_time: 16m, exp_alerts: [] }
      - alertname: StreamsDeletesWithheld
        eval_time: 17m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: deletes are withheld"
              runbook: docs/runbook.md#streamsdeleteswithheld
      - { alertname: StreamsDeletesWithheld, eval_time: 18m, exp_alerts: [] }

  - name: RowsQuarantined
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="rows_quarantined"}', values: 0 0 1x30 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x34 }
    alert_rule_test:
      - { alertname: StreamsRowsQuarantined, eval_time: 31m, exp_alerts: [] }
      - alertname: StreamsRowsQuarantined
        eval_time: 32m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: rows are set aside"
              runbook: docs/runbook.md#streamsrowsquarantined
      - { alertname: StreamsRowsQuarantined, eval_time: 33m, exp_alerts: [] }

  - name: UndecodableMessages
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="undecodable_messages"}', values: 0 0 1 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x4 }
    alert_rule_test:
      - { alertname: StreamsUndecodableMessages, eval_time: 1m, exp_alerts: [] }
      - alertname: StreamsUndecodableMessages
        eval_time: 2m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: another program writes to its topics"
              runbook: docs/runbook.md#streamsundecodablemessages
      - { alertname: StreamsUndecodableMessages, eval_time: 3m, exp_alerts: [] }

  - name: ChangeStorm
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="change_storm"}', values: 0 0 1x30 0 0 }
      - { series: 'streams_findings{feed="b",code="scope_unlisted"}', values: 1x34 }
    alert_rule_test:
      - { alertname: StreamsChangeStorm, eval_time: 31m, exp_alerts: [] }
      - alertname: StreamsChangeStorm
        eval_time: 32m
        exp_alerts:
          - exp_labels: { feed: a, severity: info }
            exp_annotations:
              summary: "a: nearly every row changes"
              runbook: docs/runbook.md#streamschangestorm
      - { alertname: StreamsChangeStorm, eval_time: 33m, exp_alerts: [] }

  - name: StageNotReady
    interval: 1m
    input_series:
      - { series: 'streams_stage_ready{feed="a",stage="differ",instance="one"}', values: 1 0 1 0x5 1 }
      - { series: 'streams_stage_ready{feed="a",stage="differ",instance="two"}', values: 1x9 }
    alert_rule_test:
      - { alertname: StreamsStageNotReady, eval_time: 7m, exp_alerts: [] }
      - alertname: StreamsStageNotReady
        eval_time: 8m
        exp_alerts:
          - exp_labels: { feed: a, stage: differ, severity: warning }
            exp_annotations:
              summary: "a: a differ cannot reach its servers"
              runbook: docs/runbook.md#streamsstagenotready
      - { alertname: StreamsStageNotReady, eval_time: 9m, exp_alerts: [] }

  - name: a monitor that hangs
    interval: 1m
    input_series:
      - { series: 'streams_monitor_last_look_timestamp_seconds{feed="a"}', values: 0+60x10 600x20 }
    alert_rule_test:
      - { alertname: StreamsMonitorSilent, eval_time: 19m, exp_alerts: [] }
      - alertname: StreamsMonitorSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "no monitor is looking, so the other alerts are blind"
              runbook: docs/runbook.md#streamsmonitorsilent

  - name: a monitor that is gone
    interval: 1m
    input_series:
      - { series: 'streams_monitor_last_look_timestamp_seconds{feed="a"}', values: 0+60x10 stale }
    alert_rule_test:
      - { alertname: StreamsMonitorSilent, eval_time: 15m, exp_alerts: [] }
      - alertname: StreamsMonitorSilent
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "no monitor is looking, so the other alerts are blind"
              runbook: docs/runbook.md#streamsmonitorsilent

  - name: LedgerBroken
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="ledger_broken"}', values: 0 0 1x40 }
    alert_rule_test:
      - { alertname: StreamsLedgerBroken, eval_time: 2m, exp_alerts: [] }
      - alertname: StreamsLedgerBroken
        eval_time: 35m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: the ledger was altered"
              runbook: docs/runbook.md#streamsledgerbroken

  - name: HeadStale
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="head_stale"}', values: 0 0 1x40 }
    alert_rule_test:
      - { alertname: StreamsHeadStale, eval_time: 2m, exp_alerts: [] }
      - alertname: StreamsHeadStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: no head was written in time"
              runbook: docs/runbook.md#streamsheadstale

  - name: Discrepancy
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="discrepancy"}', values: 0 0 1x40 }
    alert_rule_test:
      - { alertname: StreamsDiscrepancy, eval_time: 2m, exp_alerts: [] }
      - alertname: StreamsDiscrepancy
        eval_time: 35m
        exp_alerts:
          - exp_labels: { feed: a, severity: warning }
            exp_annotations:
              summary: "a: the source and the ledger disagree"
              runbook: docs/runbook.md#streamsdiscrepancy

  - name: ErasureUnfinished
    interval: 1m
    input_series:
      - { series: 'streams_findings{feed="a",code="erasure_unfinished"}', values: 0 0 1x40 }
    alert_rule_test:
      - { alertname: StreamsErasureUnfinished, eval_time: 2m, exp_alerts: [] }
      - alertname: StreamsErasureUnfinished
        eval_time: 35m
        exp_alerts:
          - exp_labels: { feed: a, severity: critical }
            exp_annotations:
              summary: "a: an erasure is not finished"
              runbook: docs/runbook.md#streamserasureunfinished
