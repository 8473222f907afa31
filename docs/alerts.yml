# Alerts for tower-egress. docs/operating.md says what to do about each.
groups:
  - name: tower-egress
    rules:
      - alert: EgressRetriesRising
        expr: |
          sum by (host) (rate(egress_retries_total[5m]))
            / sum by (host) (rate(egress_attempts_total[5m])) > 0.25
        for: 10m
        annotations:
          summary: "Over a quarter of the attempts on {{ $labels.host }} are retries."
      - alert: EgressRouteOpen
        expr: |
          max by (host, country) (egress_route_state) == 2
            and sum by (host, country) (rate(egress_attempts_total[5m])) > 0
        for: 5m
        annotations:
          summary: "The route to {{ $labels.host }} is open."
      - alert: EgressNoPages
        expr: |
          sum by (host) (rate(egress_attempts_total[5m])) > 0
            unless sum by (host) (rate(egress_pages_total[5m])) > 0
            unless sum by (host) (rate(egress_not_modified_total[5m])) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.host }} takes requests and returns no validated page."
      - alert: EgressPagesCostMore
        expr: |
          sum by (host) (rate(egress_transferred_bytes_total[30m]))
            / sum by (host) (rate(egress_pages_total[30m]))
          > 2 * sum by (host) (rate(egress_transferred_bytes_total[1d]))
            / sum by (host) (rate(egress_pages_total[1d]))
          unless sum by (host) (rate(egress_not_modified_total[30m]))
            > sum by (host) (rate(egress_pages_total[30m]))
        for: 30m
        annotations:
          summary: "A page of {{ $labels.host }} costs twice the bytes that it did."
      - alert: EgressGatewayStopped
        expr: max by (gateway) (egress_gateway_state) >= 4
        for: 2m
        annotations:
          summary: "The gateway {{ $labels.gateway }} is down, refuses the account, or has reached max_bytes."
