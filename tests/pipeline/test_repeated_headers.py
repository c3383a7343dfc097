"""What a connection remembers of its latest request's headers must never stand in for the next one's."""

import pytest

from gateway.fronts.repeated_headers import RepeatedHeaders
from gateway.protocol.headers import HeaderRules
from gateway.protocol.messages import Rejected


def test_each_request_is_read_by_its_own_headers_and_the_rules_in_force():
    repeated, plain, ignoring = RepeatedHeaders(), HeaderRules(), HeaderRules(ignored=("x-tenant",))

    for rules, tenant in [(plain, "a"), (plain, "a"), (plain, "b"), (ignoring, "b"), (plain, "a")]:
        headers = repeated.by_name([(b"x-tenant", tenant.encode()), (b"content-length", b"2")])
        forwarded, identifying = repeated.to_upstream(rules, headers)

        assert headers == {"x-tenant": tenant}
        assert (forwarded, identifying) == rules.to_upstream(headers)
        headers["mcp-session-id"] = forwarded["mcp-session-id"] = "changed later"


def test_repeated_header_is_refused_each_time():
    repeated = RepeatedHeaders()
    repeated.by_name([(b"onceward-run", b"a")])

    for _ in range(2):
        with pytest.raises(Rejected, match="more than once"):
            repeated.by_name([(b"onceward-run", b"a")] * 2)
