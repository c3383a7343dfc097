groups:
  - name: onceward
    rules:
      - alert: OncewardLedgerDown
        expr: onceward_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The ledger does not answer, so writes are refused.
      - alert: OncewardLedgerInDoubt
        expr: onceward_ledger_in_doubt == 1
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: The ledger may have forgotten writes, so new ones are refused. See onceward writes status.
      - alert: OncewardUnknownOutcome
        expr: max by (upstream) (onceward_unknown_oldest_age_seconds) > 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A write has been unknown for 15 minutes. See onceward ops list.
      - alert: OncewardDuplicate
        expr: max by (upstream) (onceward_duplicated_operations) > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: A write has taken effect twice. See the console's inbox.
      - alert: OncewardBudgetStops
        expr: sum by (upstream) (increase(onceward_budget_stops_total[10m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: A budget is refusing calls. See onceward runs list.
      - alert: OncewardLoopBlocked
        expr: sum by (upstream) (increase(onceward_loops_total{action="blocked"}[10m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: A run is looping. See onceward runs list.
