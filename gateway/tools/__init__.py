"""Programs that run beside a gateway: writing policies, reports, drills and the demo."""
