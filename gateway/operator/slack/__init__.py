"""Approvals and unknown writes in a Slack channel, with buttons that decide them."""
