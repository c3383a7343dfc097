"""Presents a server that speaks stdio as one that speaks Streamable HTTP."""

from gateway.upstreams.stdio.child import OnBehalf
from gateway.upstreams.stdio.transport import StdioTransport

__all__ = ["OnBehalf", "StdioTransport"]
