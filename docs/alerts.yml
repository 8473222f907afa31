# Alerts for tower-egress. docs/operating.md says what to do about each.
groups:
  - name: tower-egress
    rules:
      - alert: EgressRetriesRising
        expr: |
          sum by (host) (rate(egress_retries_total[5m]))
            / sum by (host) (rate(egress_attempts_total[5m])) > 0.25
          and sum by (host) (increase(egress_attempts_total[5m])) >= 20
        for: 10m
        annotations:
          summary: "Over a quarter of the attempts on {{ $labels.host }} are retries."
      # A worker's gauge keeps its last value, so only a worker that still uses the route counts.
      - alert: EgressRouteOpen
        expr: |
          max by (host, country) (
            egress_route_state == 2 and sum without (class) (rate(egress_attempts_total[5m])) > 0
          )
        for: 5m
        annotations:
          summary: "The route to {{ $labels.host }} is open."
      # A redirect is a success and no page. If each leads to a failure, half of the attempts fail.
      - alert: EgressNoPages
        expr: |
          sum by (host) (rate(egress_attempts_total{class!="ok"}[5m]))
            / sum by (host) (rate(egress_attempts_total[5m])) > 0.4
            unless sum by (host) (rate(egress_pages_total[5m])) > 0
            unless sum by (host) (rate(egress_not_modified_total[5m])) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.host }} takes requests and returns no validated page."
      # The ratio means little with few pages, or if most successes are redirects or 304s.
      - alert: EgressPagesCostMore
        expr: |
          sum by (host) (rate(egress_transferred_bytes_total[30m]))
            / sum by (host) (rate(egress_pages_total[30m]))
          > 2 * sum by (host) (rate(egress_transferred_bytes_total[1d]))
            / sum by (host) (rate(egress_pages_total[1d]))
          and sum by (host) (increase(egress_pages_total[30m])) >= 20
          unless sum by (host) (rate(egress_attempts_total{class="ok"}[30m]))
            > 2 * sum by (host) (rate(egress_pages_total[30m]))
        for: 30m
        annotations:
          summary: "A page of {{ $labels.host }} costs twice the bytes that it did."
      - alert: EgressGatewayStopped
        expr: max by (gateway) (egress_gateway_state) >= 4
        for: 2m
        annotations:
          summary: "The gateway {{ $labels.gateway }} is down, refuses the account, or has reached max_bytes."
      # The second part is for a worker that fails before it is first scraped.
      - alert: EgressRequestsNotParked
        expr: |
          increase(egress_not_parked_total[10m]) > 0
            or (egress_not_parked_total > 0
              unless last_over_time(egress_not_parked_total[1d] offset 10m))
        annotations:
          summary: "{{ $labels.instance }} has failed requests that it could not park."
      - alert: EgressStoreLost
        expr: increase(egress_store_lost_total[10m]) > 0 or egress_store_connected == 0
        annotations:
          summary: "{{ $labels.instance }} has lost Redis, or Redis has evicted the fleet's keys."
