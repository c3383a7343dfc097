"""Every preset loads, and those that cannot be run against their servers behave against a scripted one."""

import pytest
from ruamel.yaml import YAML

from gateway import shipped
from gateway.config.load import load_file
from tests.support.shop import decide, open_shop
from tests.support.upstream import saying

PRESETS = sorted(path.stem for path in shipped.folder("policies").glob("*.yaml"))
PULL = {"owner": "acme", "repo": "shop", "pullNumber": 7}


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_loads(gateways, preset):
    config = load_file(gateways.write_config(upstream=f"policy: [preset:{preset}]"), environment={})
    tools = YAML(typ="safe").load(shipped.folder("policies") / f"{preset}.yaml")["tools"]

    assert all(config.upstreams["shop"].policy.rule_for(tool).origin for tool in tools)


@pytest.mark.parametrize(
    ("preset", "tool", "arguments", "sent"),
    [
        ("github", "issue_write", {"method": "create", "title": "Bug"}, 1),
        ("github", "issue_write", {"method": "update", "state": "closed"}, 2),
        ("github", "projects_write", {"method": "create_project"}, 1),
        ("github", "projects_write", {"method": "update_project_item"}, 2),
        ("github", "actions_run_trigger", {"method": "run_workflow"}, 1),
        ("github", "add_issue_comment", {"body": "Done"}, 1),
        ("stripe", "stripe_api_read", {}, 2),
        ("stripe", "stripe_api_write", {}, 1),
    ],
)
async def test_identical_call_is_sent_again_only_where_that_is_harmless(
    gateways, upstream, preset, tool, arguments, sent
):
    gateway = await gateways.start(upstream=f"policy: [preset:{preset}]")
    for _ in range(2):
        await gateway.call(tool, arguments)

    assert upstream.count(tool) == sent


API = "https://api.github.com/repos/acme/shop"
REFUSED = [
    ("create_or_update_file", f"failed to create/update file: PUT {API}/contents/a: 409 is at 1f but expected 2e []"),
    ("create_or_update_file", "SHA mismatch: provided SHA 1f is stale. Current file SHA is 2e."),
    (
        "delete_file",
        f"failed to update reference: PATCH {API}/git/refs/heads/main: 422 Update is not a fast forward []",
    ),
    ("push_files", "failed to update reference: Update is not a fast forward"),
    ("create_pull_request", "failed to create pull request: Validation Failed\nPullRequest.head (invalid)"),
    ("issue_write", "failed to create issue: GitHub secondary rate limit exceeded. Retry after 1m0s."),
]
IN_DOUBT = [
    ("issue_write", f"failed to create issue: POST {API}/issues: 502 Server Error []"),
    ("issue_write", f"failed to create issue: POST {API}/issues: 408 Request Timeout []"),
    ("issue_write", f"failed to set issue field values: POST {API}/issues/7: 422 Validation Failed []"),
    ("add_issue_comment", f'failed to create comment: Post "{API}/issues/404/comments": context deadline exceeded'),
    ("add_issue_comment", f"failed to read response body: failed to create comment: POST {API}: 404 Not Found"),
]


async def test_github_refusal_frees_the_retry_and_no_other_error_does(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:github]")
    sent_again = []
    for number, (tool, text) in enumerate(REFUSED + IN_DOUBT):

        async def fail(seen, text=text):
            return seen.tool_error(text)

        upstream.next(tool, fail)
        answers = [await gateway.call(tool, {"method": "create"}, run=f"run-{number}") for _ in range(2)]
        sent_again += [(tool, text)] if answers[1].verdict == "executed" else []

    assert sent_again == REFUSED


async def test_github_workflow_can_be_polled_for_as_long_as_it_runs(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:github]")
    upstream.always("actions_get", saying("in_progress"))
    answers = [await gateway.call("actions_get", {"resource_id": "7"}, run="r") for _ in range(8)]

    assert {answer.text for answer in answers} == {"in_progress"}


async def test_github_takes_a_second_review_in_the_same_words_and_no_retry(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:github]")
    for method in ["create", "create", "submit_pending", "submit_pending"] * 2:
        await gateway.call("pull_request_review_write", PULL | {"method": method})

    assert [arguments["method"] for _, arguments in upstream.effects] == ["create", "submit_pending"] * 2


async def test_github_review_that_was_posted_is_not_released_by_the_end_of_another(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:github]")
    posted = PULL | {"event": "COMMENT", "body": "Looks good"}
    await gateway.call("create_pull_request_review", posted)
    await gateway.call("delete_pending_pull_request_review", PULL)
    await gateway.call("create_pull_request_review", posted)

    assert upstream.count("create_pull_request_review") == 1


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("write_file", {"path": "test_app.py", "content": "tea"}),
        ("write_file", {"path": "/tests/app.py", "content": "tea"}),
        ("write_file", {"path": "app.py", "content": "tea, milk, bread"}),
        ("move_file", {"source": "old.py", "destination": "test_app.py"}),
        ("edit_file", {"path": "test_app.py", "edits": [{"oldText": "tea, milk", "newText": "tea"}]}),
        ("edit_file", {"path": "app.py", "edits": [{"oldText": "tea, milk", "newText": "tea, milk, sugar"}]}),
        ("edit_file", {"path": "app.py", "edits": [{"oldText": "milk", "newText": "milk!"}]}),
        (
            "edit_file",
            {
                "path": "app.py",
                "edits": [{"oldText": "tea, milk", "newText": "tea"}, {"oldText": "tea", "newText": "tea, milk"}],
            },
        ),
    ],
)
async def test_filesystem_edit_is_not_released_by_a_write_that_leaves_it_there(gateways, upstream, tool, arguments):
    gateway = await gateways.start(upstream="policy: [preset:filesystem]")
    edit = {"path": "app.py", "edits": [{"oldText": "tea", "newText": "tea, milk"}]}
    await gateway.call("edit_file", edit)
    await gateway.call(tool, arguments)
    await gateway.call("edit_file", edit)

    assert upstream.effects.count(("edit_file", edit)) == 1


@pytest.mark.parametrize(
    ("old", "new", "content", "sent"),
    [
        ("a, debug", "a", "f(a)\nf(a, debug)\n# end\n", 1),
        ("pass\n", "", "pass\n", 1),
        ("x = 1", "x = 2", "x = 2\nx = 1\n", 1),
        ("import os", "import os\nimport re", "import os\r\nimport re\r\n", 1),
        ("import os", "import os\nimport re", "import os\n\nimport re\n", 1),
        ("one()", "one()\n  two()", "\tone()\n\ttwo()\n", 1),
        ("x = 1", "x = 2", "x = 1\n", 2),
        ("tea", "tea, milk", "tea\n", 2),
    ],
)
async def test_filesystem_write_releases_an_edit_only_if_the_edit_is_gone(gateways, upstream, old, new, content, sent):
    gateway = await gateways.start(upstream="policy: [preset:filesystem]")
    edit = {"path": "app.py", "edits": [{"oldText": old, "newText": new}]}
    await gateway.call("edit_file", edit)
    await gateway.call("write_file", {"path": "app.py", "content": content})
    await gateway.call("edit_file", edit)

    assert upstream.count("edit_file") == sent


async def test_github_submission_is_not_released_by_a_review_that_was_never_pending(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:github]")
    await gateway.call("submit_pending_pull_request_review", PULL)
    await gateway.call("create_pull_request_review", PULL | {"event": "COMMENT"})
    await gateway.call("submit_pending_pull_request_review", PULL)

    assert upstream.count("submit_pending_pull_request_review") == 1


async def test_stripe_refund_is_not_repeated_by_a_new_run_or_another_reason(gateways, upstream):
    gateway = await gateways.start(upstream="policy: [preset:stripe]")
    for run, reason in [("first", "duplicate"), ("second", "requested_by_customer")]:
        await gateway.call("create_refund", {"payment_intent": "pi_1", "reason": reason}, run=run)

    assert upstream.count("create_refund") == 1


async def test_example_shop_refunds_once_approved_and_takes_a_booking_back(gateways, upstream):
    open_shop(upstream)
    gateway = await gateways.start(upstream=f"policy: {shipped.folder('policies') / 'examples/shop.yaml'}")
    over_the_limit, over_the_total, held = [
        await gateway.call("refund", {"id": 7, "order_id": 7, "amount": amount}) for amount in (501, 11, 10)
    ]
    await decide(gateway, held.operation)
    refunded = await gateway.call("refund", {"id": 7, "order_id": 7, "amount": 10})
    await gateway.call("book", {"room": 1}, run="r")
    await gateway.act("/v1/runs/r/compensate")

    assert [it.verdict for it in (over_the_limit, over_the_total, held, refunded)] == [
        "denied",
        "precondition_failed",
        "approval_required",
        "executed",
    ]
    assert refunded.receipt["check"] == "confirmed"
    assert [tool for tool, _ in upstream.effects] == ["refund", "book", "cancel"]
