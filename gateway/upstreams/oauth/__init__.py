"""Gets the access tokens that HTTP upstreams ask for."""
