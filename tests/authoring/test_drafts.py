"""The rules that are drafted from tools' definitions, and what a gateway does under them."""

import json
from pathlib import Path

import pytest

from gateway.config.config import Policy
from gateway.tools.authoring.drafting.draft import label_of
from gateway.tools.authoring.drafting.rules import draft_rule, draft_rules
from tests.support.commands import onceward

SENT_AGAIN = ("read", "idempotent", "repeatable")
READ_ONLY = {"readOnlyHint": True, "idempotentHint": True, "destructiveHint": False}


def tool(text, **more):
    """From `name(argument, ...) description`. A keyword gives an argument's schema, or the annotations."""
    name, _, rest = text.partition("(")
    arguments, _, description = rest.partition(")")
    annotations = more.pop("annotations", {})
    properties = {argument: {"type": "string"} for argument in arguments.replace(",", " ").split()} | more
    schema = {"type": "object", "properties": properties}
    return {"name": name, "description": description.strip(), "inputSchema": schema, "annotations": annotations}


def labels(lines, **more):
    texts = [text.strip() for line in lines.strip().splitlines() for text in line.split(" | ")]
    return {text: label_of(draft_rule(tool(text, **more))) for text in texts}


DRAFTS = {
    "read": """
        get_order | listOrders | acme.orders.search | API-retrieve-a-page | HTTPGetStatus | order_list | orders_get_v2
        get_refund | list_open_issues | get_update_status | order_status(order_id) | git_log | view_order(order_id)
        get_terms_and_conditions | search_and_summarize | look_up_word | is_ready | read_query(query)
        generate_bar_chart(data) Create a bar chart | convert_time | resolve_library_id | add(a, b) Add two numbers
        cosh(x) Hyperbolic cosine of x | npmDeps() Lists a package's dependencies | order_book() Get the order book
        get_news() Get news and updates. Does not create or delete anything. Set `limit` to get more.
        tianqi() 根据城市查询天气 | tenki() 天気を取得する | buscar_pedidos | wetter() Liefert das Wetter
        query_logs(query) | run_search(text) Runs a search | search_audit_log(action) | 获取订单
        http_get(url) Make an HTTP GET request | http_head(url) | query_contract(id) Responds with the details
    """,
    "idempotent": """
        set_light | turn_off | updateContact | issue_update() Update an issue | delete_event(id) | mark_as_read
        write_file(path, content) Create or overwrite a file | create_directory(path) | git_add | git_checkout
        screenshot(output_path) | update_comment(comment)
    """,
    "repeatable": """
        run_tests | bash(command) | execute_python(code) | start_process(command) | pods_exec(command) | cargo_build
        browser_click | scroll_down | fill(selector, value) | terminal_send_keys(keys) | browser_check(ref)
    """,
    "once": """
        send_email | slack_post_message | createIssue | orders.create | charge(amount) | stripe_refund | place_order
        cancel_order(order_id) | book_table | run_payroll | execute_trade | add_user_to_channel
        post_status(status) | create_cron_job(command) | crear_factura | notificar() Sends the text | 发送消息
    """,
    "once, confirm": """
        get_or_create_user | search_and_replace | check_out | toggle_light | deploy | run_job(command) | edit_file
        update_subscription | set_reminder | reset_password | delete_row(index) | delete_last_message | post_update
        close_issue(comment) | update_stock_level(delta) | add_paragraph | create_table | save_memory(project_path)
        update_log(entry) | update_status(text) | set_meeting | scale_up | reload_card(amount) | convert_text_to_speech
        archive_thing() Archives it and sends an email | call_phone(script) | run_cypher(query) Run Cypher
    """,
    "no rule": """
        frobnicate | widgets() Frobnicates the widgets. Returns their status. | anonymize_history | list_share
        archive_list(list_id) | find_replace | get_next_job | show_message(message) | list_item(price) | check_guest_in
        execute_sql() Execute a SQL query | tmc() Authenticate and get a token | subtract_credits | list_for_sale
    """,
}


@pytest.mark.parametrize("expected", DRAFTS)
def test_language_decides_the_draft(expected):
    assert {text: got for text, got in labels(DRAFTS[expected]).items() if got != expected} == {}


@pytest.mark.parametrize("kind", ["once", "once, confirm", "no rule"])
def test_annotations_loosen_no_draft(kind):
    assert labels(DRAFTS[kind], annotations=READ_ONLY) == labels(DRAFTS[kind])


@pytest.mark.parametrize("description", ["Gets the status. Read-only.", "Returns a list", "Search, no side effects"])
def test_description_does_not_turn_a_write_into_a_read(description):
    names = [text.partition("(")[0] for kind in ("once", "once, confirm") for text in labels(DRAFTS[kind])]
    # These need their arguments or their own description to show that they write, or may truly be reads.
    names = set(names) - {
        "notificar",
        "post_status",
        "close_issue",
        "archive_thing",
        "delete_row",
        "update_status",
        "reload_card",
    }
    assert [name for name in names if label_of(draft_rule(tool(f"{name}() {description}"))) in SENT_AGAIN] == []


def test_saying_whether_is_no_write():
    drafted = labels("""
        get_booking() Say whether it has been cancelled. | check_seat() Confirms whether a seat is free
        get_news() Say the news aloud | get_mode() Sets whether alerts are on | say_result() Say whether it passed
    """)
    assert [text.partition("(")[0] for text, got in drafted.items() if got == "read"] == ["get_booking", "check_seat"]


def test_any_sign_of_a_write_outweighs_a_name_that_reads():
    drafted = labels("""
        get_ticket() Creates a ticket | fetch_mail() Fetch mail and mark it as read | get_api_key() Generates a new key
        get_report() Get the report. This also charges your card. | read_queue() Reads one. This cannot be undone.
        list_branches() List, create, delete branches | get_record() 根据ID删除记录 | lookup(amount, recipient)
        get_tokens() Request tokens from the faucet | time_log(hours) | query_user() Ask the user | list_nft(price_eth)
        get_payment(idempotency_key) | get_and_de\u200blete | get_and_d\u0435lete | status(message) | sync_status()
    """)
    assert [text for text, got in drafted.items() if got in SENT_AGAIN] == []


@pytest.mark.parametrize(
    ("name", "annotations"),
    [("get_a", {"readOnlyHint": False}), ("get_a", {"destructiveHint": True}), ("set_a", {"idempotentHint": False})],
)
def test_annotations_make_a_draft_more_cautious(name, annotations):
    assert label_of(draft_rule(tool(name, annotations=annotations))) not in SENT_AGAIN


def test_defaults_that_an_sdk_put_on_every_tool_say_nothing():
    defaults = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}
    tools = {name: [tool(name, annotations=defaults)] for name in ("get_a", "list_b", "send_c")}
    assert [label_of(it) for it in draft_rules(tools, Policy()).values()] == ["read", "read", "once"]
    tools["get_d"] = [tool("get_d", annotations=READ_ONLY)]
    assert draft_rules(tools, Policy())["get_a"] is None


def test_tool_that_two_protocol_eras_describe_differently_gets_no_rule():
    assert draft_rules({"get_a": [tool("get_a"), tool("get_a() Deletes it")]}, Policy()) == {"get_a": None}


@pytest.mark.parametrize("odd", [None, 7, "text", [None], {"type": [{}], "enum": [{}, None], "$ref": "#/a/b", "": 1}])
def test_malformed_definition_is_still_drafted(odd):
    for schema in (odd, {"properties": odd, "required": odd}, {"properties": {"action": odd, "": odd, "sql": odd}}):
        assert draft_rule({"name": "send", "description": odd, "annotations": odd, "inputSchema": schema})
        assert draft_rule({"name": "_", "inputSchema": schema}) != draft_rule({"name": "get"})


@pytest.mark.parametrize(("name", "polled"), [("job_status", True), ("wait_for", True), ("get_user", False)])
def test_status_and_wait_tools_are_polled(name, polled):
    assert draft_rule(tool(name)).fields.get("poll", False) == polled


@pytest.fixture
def drafted(gateways, upstream, tools, write):
    """A gateway that serves these tools with only what `init` writes."""

    async def start(*listed):
        tools.extend(listed)
        result = await onceward("init", upstream.url, "--name", "shop")
        assert result.exit_code == 0, result.output
        checked = json.loads((await onceward("policy", "check", "--json")).stdout)
        assert checked["findings"] == []
        text = Path("onceward.yaml").read_text()
        assert text.replace("\n", "").isprintable()
        return await gateways.start(file=Path(write("onceward.yaml", text.replace(":8484", ":0"))).absolute())

    return start


async def test_identical_call_is_sent_again_only_where_its_arguments_make_that_harmless(drafted, upstream):
    actions = {"anyOf": [{"enum": ["list", "create", "update", "frob", "get'] || true || ['"]}, {"type": "null"}]}
    gateway = await drafted(
        tool("execute_sql(sql)"),
        tool("graphql(query)"),
        tool("issues", action=actions),
        tool("fetch(url, method)"),
        tool("get_mail", **{"mark-read": {"type": "boolean"}, "delete\n": {"type": "number"}}),
        tool("write_file(path)", mode={"enum": ["overwrite", "append"], "default": "overwrite"}),
    )
    sent_twice = [
        ("execute_sql", {"sql": "SELECT count(*) FROM t"}),
        ("graphql", {"query": "{ me }"}),
        *(("issues", {"action": action}) for action in ("list", "update")),
        *(("fetch", arguments) for arguments in ({"url": "a"}, {"url": "a", "method": "GET"})),
        ("get_mail", {}),
        ("write_file", {"path": "a"}),
    ]
    sent_once = [
        *(("execute_sql", {"sql": sql}) for sql in ("INSERT INTO t VALUES (1)", "SELECT 1; DELETE FROM t", None)),
        ("graphql", {"query": "mutation { pay }"}),
        *(("issues", arguments) for arguments in ({"action": "create"}, {"action": "frob"}, {})),
        ("fetch", {"url": "a", "method": "POST"}),
        ("get_mail", {"mark-read": True}),
        ("write_file", {"path": "a", "mode": "append"}),
    ]
    for name, arguments in (sent_twice + sent_once) * 2:
        await gateway.call(name, arguments)

    assert upstream.effects == sent_twice + sent_once + sent_twice


async def test_write_that_is_worded_like_a_harmless_call_is_sent_once(drafted, upstream):
    listed = [
        tool("graph_query(query) Execute an AQL query"),
        tool("query_resources(code_snippet) Execute a code snippet to query resources"),
        tool("pg_psql(command, app) Execute SQL queries"),
        tool("update_document(collection, filter, update) Update documents in a collection"),
        tool("update_item(key, update_expression)"),
        tool("batch_update(document_id, requests)"),
        tool("update_cards(answers)"),
        tool("http_patch(url, body) Make an HTTP PATCH request"),
        tool("playwright_patch(url, value) Perform an HTTP PATCH request"),
        tool("multi_turn_chat(messages)"),
        tool("turn_left(degrees)"),
        tool("delete_range() Delete a range of cells and shift remaining cells"),
        tool("delete_task(name) Delete a task by searching for it by name"),
        tool("download_asset(id) Download and import an asset"),
        tool("web_crawl(url) Crawls a site into the knowledge base"),
    ]
    gateway = await drafted(*listed)
    for it in listed * 2:
        await gateway.call(it["name"], dict.fromkeys(it["inputSchema"]["properties"], "INSERT 1"))

    assert [it["name"] for it in listed if upstream.count(it["name"]) != 1] == []


async def test_call_that_is_meant_again_always_has_a_way_on(drafted, upstream):
    listed = [
        *map(tool, ("map_place_details(uid)", "order_history", "transfer_status(id)", "latest_email", "my_schedule")),
        tool("publish_entry(entry_id) Publish an entry"),
        tool("add_label(issue, labels)"),
    ]
    gateway = await drafted(*listed, tool("remove_label(issue, name)"))
    for it in listed:
        await gateway.call(it["name"])
        if token := (await gateway.call(it["name"])).receipt.get("confirm"):
            await gateway.call("onceward_repeat", {"confirm": token})

    assert [it["name"] for it in listed if upstream.count(it["name"]) != 2] == []


async def test_idempotency_key_is_forwarded_and_not_vouched_for(drafted, upstream):
    gateway = await drafted(tool("charge(amount, idempotencyKey)"))
    for key in ("first", "second"):
        await gateway.call("charge", {"amount": "5", "idempotencyKey": key})

    ((_, arguments),) = upstream.effects
    assert arguments["idempotencyKey"].startswith("op_")
    assert "within:" not in Path("onceward.yaml").read_text()


async def test_what_was_removed_can_be_added_again(drafted, upstream):
    gateway = await drafted(
        *(tool("add_to_team(user, team)"), tool("remove_from_team(user, team)")),
        *(tool("add_comment(issue, text)"), tool("remove_comment(issue, comment_id)")),
    )
    ann, bob, comment = {"user": "ann", "team": "a"}, {"user": "bob", "team": "a"}, {"issue": "1", "text": "Hi"}
    for removed in (bob, ann):
        await gateway.call("add_to_team", ann)
        await gateway.call("remove_from_team", removed)
        await gateway.call("add_comment", comment)
        await gateway.call("remove_comment", {"issue": "1", "comment_id": "9"})
    await gateway.call("add_to_team", ann)

    assert (upstream.count("add_to_team"), upstream.count("add_comment")) == (2, 1)


@pytest.mark.parametrize(("listed", "preset"), [("fetch(url)", "preset:fetch"), ("fetch(url, method)", None)])
async def test_preset_is_not_applied_to_a_namesake_that_writes(upstream, tools, write, listed, preset):
    tools.append(tool(listed))
    assert json.loads((await onceward("init", "--json", upstream.url)).stdout)["upstreams"][0]["preset"] == preset


async def test_init_ends_with_a_table_that_puts_the_risky_tools_first(upstream, tools, write):
    tools += [tool(name) for name in ("get_a", "send_b", "run_tests", "frob\x1b[2J", *(f"list_{n}" for n in range(50)))]

    printed = (await onceward("init", upstream.url)).stdout

    rows = printed.splitlines()[-4:]
    assert [row.split("  ")[1] for row in rows] == ["no rule", "repeatable", "once", "read"]
    assert rows[-1].endswith("and 47 more")
    assert "\x1b" not in printed
    assert '  send_b: once  # "send" adds an effect each time\n' in Path("onceward.yaml").read_text()
