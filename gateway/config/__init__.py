"""YAML to a checked, compiled policy. No I/O after loading."""
