# Each alert has an entry in docs/runbook.md. The verdicts come from `streams monitor`, which
# tells a burst or a replay from trouble, so no rule here sets a threshold on lag.
groups:
  - name: snapshot-streams
    rules:
      - alert: StreamsPollerDead
        expr: max by (feed) (streams_findings{code=~"poller_dead|poll_slow"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: no poll is finishing"
          runbook: docs/runbook.md#streamspollerdead

      - alert: StreamsServerDown
        expr: max by (feed) (streams_findings{code="server_down"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: Kafka, Redis or the ledger does not answer"
          runbook: docs/runbook.md#streamsserverdown

      - alert: StreamsConsumerStopped
        expr: max by (feed) (streams_findings{code="consumer_stopped"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: rows wait for a group with no members"
          lag: &lag >-
            {{ with printf "sum(max by (group, topic, partition) (streams_lag_rows{feed='%s'}))" $labels.feed | query }}{{ . | first | value | printf "%.0f" }} rows wait{{ end }}{{ with printf "max(streams_lag_seconds{feed='%s'})" $labels.feed | query }}, the oldest for {{ . | first | value | printf "%.0f" }} s{{ end }}
          runbook: docs/runbook.md#streamsconsumerstopped

      - alert: StreamsConsumerStuck
        expr: max by (feed) (streams_findings{code="consumer_stuck"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: a running group does not move"
          lag: *lag
          runbook: docs/runbook.md#streamsconsumerstuck

      - alert: StreamsSinkFailing
        expr: max by (feed) (streams_findings{code="sink_failing"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: a sink cannot deliver"
          runbook: docs/runbook.md#streamssinkfailing

      - alert: StreamsDeadLetters
        expr: max by (feed) (streams_findings{code="dead_letters"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: a sink has dead letters"
          runbook: docs/runbook.md#streamsdeadletters

      - alert: StreamsRetentionNear
        expr: max by (feed) (streams_findings{code="retention_near"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: retention is about to remove unread messages"
          lag: *lag
          runbook: docs/runbook.md#streamsretentionnear

      - alert: StreamsSnapshotsLost
        expr: max by (feed) (streams_findings{code="snapshots_lost"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: snapshots expired unread"
          runbook: docs/runbook.md#streamssnapshotslost

      - alert: StreamsFeedCannotRun
        expr: max by (feed) (streams_findings{code=~"wrong_settings|topics_at_risk|never_run"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: it has never run, or its settings do not fit"
          runbook: docs/runbook.md#streamsfeedcannotrun

      - alert: StreamsLagGrowing
        expr: max by (feed) (streams_findings{code="lag_growing"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: a group falls further behind"
          lag: *lag
          runbook: docs/runbook.md#streamslaggrowing

      - alert: StreamsPollsFailing
        expr: max by (feed) (streams_findings{code="poll_failed"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: polls fail"
          runbook: docs/runbook.md#streamspollsfailing

      - alert: StreamsDeletesWithheld
        expr: max by (feed) (streams_findings{code="deletes_withheld"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: deletes are withheld"
          runbook: docs/runbook.md#streamsdeleteswithheld

      - alert: StreamsRowsQuarantined
        expr: max by (feed) (streams_findings{code="rows_quarantined"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: rows are set aside"
          runbook: docs/runbook.md#streamsrowsquarantined

      - alert: StreamsUndecodableMessages
        expr: max by (feed) (streams_findings{code="undecodable_messages"}) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: another program writes to its topics"
          runbook: docs/runbook.md#streamsundecodablemessages

      - alert: StreamsChangeStorm
        expr: max by (feed) (streams_findings{code="change_storm"}) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.feed }}: nearly every row changes"
          runbook: docs/runbook.md#streamschangestorm

      - alert: StreamsLedgerBehind
        expr: max by (feed) (streams_findings{code="ledger_behind"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: its ledger lacks deltas that were written to it"
          runbook: docs/runbook.md#streamsledgerbehind

      - alert: StreamsClockWrong
        expr: max by (feed) (streams_findings{code="clock_wrong"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: a poll is dated in the future"
          runbook: docs/runbook.md#streamsclockwrong

      - alert: StreamsDocumentAltered
        expr: max by (feed) (streams_findings{code="document_altered"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: a stored document was altered or removed"
          runbook: docs/runbook.md#streamsdocumentaltered

      - alert: StreamsServiceFailed
        expr: max by (feed) (streams_findings{code="service_failed"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: one of its services has failed"
          runbook: docs/runbook.md#streamsservicefailed

      - alert: StreamsFeedFileBroken
        expr: max by (feed) (streams_findings{code="feed_file_broken"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: its feed file cannot be used"
          runbook: docs/runbook.md#streamsfeedfilebroken

      - alert: StreamsChangesHeldBack
        expr: max by (feed) (streams_findings{code="changes_held_back"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: a poll is held back, and nothing is published"
          runbook: docs/runbook.md#streamschangesheldback

      - alert: StreamsLedgerBroken
        expr: max by (feed) (streams_findings{code="ledger_broken"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: the ledger was altered"
          runbook: docs/runbook.md#streamsledgerbroken

      - alert: StreamsHeadStale
        expr: max by (feed) (streams_findings{code="head_stale"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: no head was written in time"
          runbook: docs/runbook.md#streamsheadstale

      - alert: StreamsDiscrepancy
        expr: max by (feed) (streams_findings{code="discrepancy"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: the source and the ledger disagree"
          runbook: docs/runbook.md#streamsdiscrepancy

      - alert: StreamsErasureUnfinished
        expr: max by (feed) (streams_findings{code="erasure_unfinished"}) > 0
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.feed }}: an erasure is not finished"
          runbook: docs/runbook.md#streamserasureunfinished

      - alert: StreamsStageNotReady
        expr: min by (feed, stage) (streams_stage_ready unless streams_stage_failed == 1) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feed }}: a {{ $labels.stage }} cannot reach its servers"
          runbook: docs/runbook.md#streamsstagenotready

      - alert: StreamsMonitorSilent
        expr: absent(time() - streams_monitor_last_look_timestamp_seconds < 300)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "no monitor is looking, so the other alerts are blind"
          runbook: docs/runbook.md#streamsmonitorsilent
