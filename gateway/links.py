"""The addresses of the console's pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, urlencode

PATH = "/console"


@dataclass(frozen=True, slots=True)
class Links:
    base: str = ""
    """The gateway's URL, or only the path that a proxy puts in front of it."""

    def to(self, page: str = "", /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value}, quote_via=quote, errors="replace")
        return f"{self.base}{PATH}{f'/{page}' if page else ''}{f'?{given}' if given else ''}"

    def operation(self, operation: str) -> str:
        return self.to(f"operations/{quote(operation, safe='')}")

    def approval(self, operation: str) -> str:
        return self.to(f"approvals/{quote(operation, safe='')}")

    def sign_in(self, upstream: str, **query: object) -> str:
        return self.to(f"upstreams/{quote(upstream, safe='')}/sign-in", **query)

    def run(self, name: str, principal: str, **query: object) -> str:
        """Browsers and proxies resolve dots and empty segments even if escaped, so those go in the query."""
        if {"", ".", ".."} & set(name.split("/")):
            return self.to("runs/", name=name, principal=principal, **query)
        return self.to(f"runs/{quote(name, safe='')}", principal=principal, **query)

    def about(self, facts: Mapping[str, str], *, approval: bool = False) -> str:
        """The page of the `operation` among a refusal's or a webhook's facts, else of their `run`, else the inbox."""
        if operation := facts.get("operation"):
            return self.approval(operation) if approval else self.operation(operation)
        return self.run(facts["run"], facts["principal"]) if facts.get("run") else self.to()
