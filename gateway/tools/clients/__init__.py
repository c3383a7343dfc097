"""MCP clients' config files: where they are, what their entries mean, and how to edit them in place."""
