"""A request's way through the gateway, whatever transport it came by."""
