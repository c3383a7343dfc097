"""Which of a client's variables make a call another account's, for an entry that `install` wrote."""

import pytest

from gateway.connect.places import sort_variables
from tests.support.windows import receipt


async def calls_in(desk, named, *environments):
    await desk.serve()
    arguments = ["shop", *(word for name in named for word in ("--env", name)), "--", *desk.command()]
    receipts = [receipt(await (await desk.open(*arguments, env=env)).call("charge")) for env in environments]
    return [it.get("reason", it["decision"]) for it in receipts], len(desk.calls("charge"))


async def test_retry_after_a_new_login_is_not_sent_though_the_entry_passes_the_logins_variables(desk):
    starts = [{"PATH": f"/run/fnm/{it}/bin:/usr/bin", "SSH_AUTH_SOCK": f"/tmp/ssh-{it}/agent"} for it in "12"]
    assert await calls_in(desk, starts[0], *starts) == (["executed", "repeat_unconfirmed"], 1)


async def test_call_to_another_cluster_is_not_told_that_it_was_done(desk):
    clusters = [{"KUBECONFIG": "/staging"}, {"KUBECONFIG": "/production"}]
    assert await calls_in(desk, [], *clusters) == (["executed", "key_conflict"], 1)


@pytest.mark.parametrize(
    ("names", "named", "kind"),
    [
        ("PATH DISPLAY TMPDIR SSH_AUTH_SOCK DBUS_SESSION_BUS_ADDRESS TERM_SESSION_ID TMUX_PANE", True, None),
        ("CLAUDE_CODE_SESSION_ID APP_PID MYSQL_SOCK", True, "doubt"),
        ("OPENAI_API_KEY SSH_HOST USER XDG_DATA_HOME NPM_TOKEN WARP_API_KEY CLAUDE_PROJECT_DIR", True, "account"),
        ("PGHOST PGDATABASE DOCKER_HOST REDIS_URL AWS_REGION AWS_SHARED_CREDENTIALS_FILE NODE_ENV", False, "doubt"),
        ("OPENAI_API_KEY", False, "doubt"),
        ("ANYTHING GHOSTTY_BIN_DIR HOSTNAME CONDA_DEFAULT_ENV VIRTUAL_ENV ANTHROPIC_BASE_URL HTTPS_PROXY", False, None),
    ],
)
def test_kind_of_each_variable(names, named, kind):
    for name in names.split():
        account, doubt = sort_variables({name: "1"}, [name] if named else [], all_own_known=True)
        assert ("account" if account else "doubt" if doubt else None) == kind, name
