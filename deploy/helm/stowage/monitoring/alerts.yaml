# Prometheus alerts for stowage. They assume no job name. The chart makes its PrometheusRule from this file.
#
# Every node reports a shared pool, and a pod's address changes. Leaving out instance and pod gives one alert a pool.
groups:
  - name: stowage
    rules:
      - alert: StowageDown
        expr: up == 0 and on (job, instance) last_over_time(stowage_build_info[1d])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Stowage at {{ $labels.instance }} does not answer scrapes.
          description: If it is down, no volume can be mounted through it. Check its node, then read its log.

      - alert: StowageNotReady
        expr: stowage_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.driver }} on {{ or $labels.node $labels.instance }} cannot serve."
          description: Run `stowage doctor` in its container, or read /readyz on its health port, for the cause and the fix.

      - alert: StowagePeerDown
        expr: min without (instance, pod) (stowage_peer_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.driver }} cannot reach {{ or $labels.peer "its list of peers" }}.'
          description: >-
            `stowage node list` gives the cause. Bring the node back, or open the peer port to it. If it is gone for
            good, run `stowage node forget`.

      - alert: StowagePoolUnusable
        expr: min without (instance, pod) (stowage_extra_pool_usable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pool {{ $labels.pool }} of {{ $labels.driver }} on {{ $labels.node }} is missing or does not answer.
          description: Its volumes cannot be mounted. `stowage status` gives the cause. Check its disk, and mount it again.

      - alert: StowagePoolNearlyFull
        expr: min without (instance, pod) (stowage_pool_available_bytes / stowage_pool_size_bytes) < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The pool {{ or $labels.pool "default" }} of {{ $labels.driver }} on {{ or $labels.node "all nodes" }} has
            {{ $value | humanizePercentage }} of its space left.
          description: >-
            When it is full, writes fail in its directories and sparse images. Grow it, or delete volumes and snapshots.
            `stowage volume list` shows what each uses.

      - alert: StowagePoolFillingUp
        expr: >-
          min without (instance, pod) (stowage_pool_available_bytes / stowage_pool_size_bytes) < 0.4
          and predict_linear(min without (instance, pod) (stowage_pool_available_bytes)[6h:5m], 24 * 3600) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            The pool {{ or $labels.pool "default" }} of {{ $labels.driver }} on {{ or $labels.node "all nodes" }}
            will be full within a day.
          description: Find the volume that grows with `stowage volume list`, and trim it or grow the pool's filesystem.

      - alert: StowagePoolLowOnInodes
        expr: min without (instance, pod) (stowage_pool_available_inodes / stowage_pool_inodes) < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The pool {{ or $labels.pool "default" }} of {{ $labels.driver }} on {{ or $labels.node "all nodes" }}
            is running out of inodes.
          description: >-
            Directory volumes share them. Find the one with the most files with `du --inodes`, and delete some or move
            it to a volume of type image, which has its own.

      - alert: StowagePoolOvercommitted
        expr: max without (instance, pod) (stowage_pool_promised_bytes / stowage_pool_size_bytes) > 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            The volumes of {{ $labels.driver }} on {{ or $labels.node "all nodes" }} add up to
            {{ $value | humanizePercentage }} of their pool.
          description: >-
            The pool can fill before its directories and sparse images do. Grow its filesystem, or move the data that
            must not run out to reserved images.

      # Reservations stop at the headroom, which is often well before the pool is nearly full.
      - alert: StowagePoolSpokenFor
        expr: min without (instance, pod) (stowage_pool_grantable_bytes / stowage_pool_size_bytes) < 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The pool {{ or $labels.pool "default" }} of {{ $labels.driver }} on {{ or $labels.node "all nodes" }} can grant only
            {{ $value | humanizePercentage }} of its space.
          description: >-
            Larger reserved volumes, growth, snapshots and moves to it are refused. Grow it, delete volumes and snapshots,
            or move a volume away. `stowage status` shows what each pool has granted.

      # A filesystem counts an image's blocks only roughly, and a mount takes back what mkfs or a trim gave up.
      - alert: StowageReservationMissing
        expr: max without (instance, pod) (stowage_pool_reservation_missing_bytes) > 16 * 1024 * 1024
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            The reserved volumes of {{ $labels.driver }} on {{ or $labels.node "all nodes" }} lack
            {{ $value | humanize1024 }}B of their space.
          description: >-
            Their writes fail if the pool fills. Find the image whose stowage_volume_used_bytes is below its size, see
            that the pool has room, and restart its workload, since a mount reserves it again.

      - alert: StowageMoveStalled
        expr: >-
          max without (instance, pod, phase) (stowage_move_phase_seconds{phase=~"copying|stopping"}) > 30 * 60
          and max without (instance, pod) (changes(stowage_move_remaining_bytes[30m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A move from {{ $labels.node }} has made no progress for half an hour.
          description: >-
            `stowage volume list` says what it waits for, such as a node, a disruption budget or a workload that must
            stop. Put that right, or run `stowage volume move --cancel` with the volume.

      - alert: StowageMoveBlocksVolume
        expr: max without (instance, pod, phase) (stowage_move_phase_seconds{phase=~"sealed|handed_over|undoing"}) > 10 * 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A move from {{ $labels.node }} has been in its last steps for {{ $value | humanizeDuration }}.
          description: >-
            Its workload may be unable to start meanwhile. `stowage volume list` says what it waits for. See that the
            controller and both nodes are up.

      - alert: StowageMoveUndone
        expr: max without (instance, pod, phase) (stowage_moves{phase="undone"}) > 0
        labels: {severity: info}
        annotations:
          summary: A move from {{ $labels.node }} failed or was cancelled in the last day.
          description: The volume is where it was. `stowage volume list --output json` has the reason under `moves`.

      - alert: StowageVolumesDamaged
        expr: max without (instance, pod) (stowage_pool_damaged_volumes) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The pool {{ or $labels.pool "default" }} of {{ $labels.driver }} on {{ or $labels.node "all nodes" }}
            has damaged volumes.
          description: "`stowage volume list` says which, and what each lacks. Restore it from a backup, or delete it."

      # The codes left out are the caller's mistake, or part of a retry. An operator sees a command fail for themselves.
      - alert: StowageCallsFailing
        expr: >-
          sum without (code) (rate(stowage_calls_total{method!~"Probe|Admin.*",
          code=~"Internal|Unknown|DataLoss|Unavailable|FailedPrecondition|ResourceExhausted|DeadlineExceeded"}[10m]))
          / sum without (code) (rate(stowage_calls_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing in {{ $labels.driver }} at {{ $labels.instance }}."
          description: Its log has a line "call failed" for each, with the cause and the fix.

      - alert: StowageBackendFailing
        expr: >-
          sum without (method, outcome) (rate(stowage_backend_requests_total{outcome=~"no_answer|unauthorized"}[10m]))
          / sum without (method, outcome) (rate(stowage_backend_requests_total[10m])) > 0.25
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.driver }} at {{ $labels.instance }} cannot use its backend's API."
          description: >-
            No volume can be made or moved meanwhile. Run `stowage doctor` in its container, which tells an outage
            from bad credentials.

      # The remainder is known only from the last answer, so that of an idle driver is out of date.
      - alert: StowageHcloudRateLimitLow
        expr: >-
          stowage_hcloud_rate_limit_remaining / ignoring (driver) stowage_hcloud_rate_limit < 0.1
          and on (job, instance) rate(stowage_backend_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The Hetzner project of {{ $labels.instance }} has nearly spent its rate limit.
          description: >-
            Attaching will slow down. All tokens of a project share the limit, so look for another client that polls.
            If hcloud_api_requests_total shows that it is stowage, raise HCLOUD_POLLING_INTERVAL_SECONDS.

      # A failed backup is tried again within minutes.
      - alert: StowageBackupFailing
        expr: max without (instance, pod) (stowage_backup_failed) == 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The scheduled backup of {{ or $labels.claim $labels.volume }} keeps failing.
          description: Run `stowage doctor` where the controller runs, or read the claim's Events, for the cause and the fix.

      - alert: StowageBackupOverdue
        expr: max without (instance, pod) (stowage_backup_overdue) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.claim $labels.volume }} lacks a backup that was due long ago."
          description: Run `stowage backup create {{ $labels.volume }}`, which makes one or says why it cannot.

      - alert: StowageBackupRepositoryFailing
        expr: min without (instance, pod) (stowage_backup_repository_ok) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The backup repository of {{ $labels.driver }} does not open, or has failed a check or a prune.
          description: Run `stowage doctor` where the controller runs, for the cause and the fix.

      # Only the controller that schedules has backup metrics, so without one the three alerts above are silent.
      - alert: StowageBackupsStopped
        expr: >-
          count by (job, driver) (last_over_time(stowage_backup_repository_ok[1d]))
          unless on (job, driver) stowage_backup_repository_ok
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: No controller of {{ $labels.driver }} schedules backups any more.
          description: See that a controller runs, has its backup repository set, and reaches a node.
