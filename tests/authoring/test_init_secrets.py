"""`init` writes no secret, and makes no variable of a setting."""

import json
import shlex
import stat
from pathlib import Path

import pytest

from gateway.config import credentials
from gateway.config.load import load_file
from tests.support.commands import onceward

FILE = Path("onceward.yaml")
# It has no digit and no capital, so only its place can give it away.
WORD = "swordfish"
SECRET_COMMANDS = [
    f"mysql-mcp -uroot -p{WORD}",
    f"mysql-mcp -p {WORD}",
    f"mysql-mcp -p={WORD}",
    f"sql-mcp -U sa -P {WORD}",
    f"redis-mcp -a {WORD}",
    f"ldap-mcp -w{WORD}",
    f"npx -y db-mcp -p {WORD}",
    f"docker run -i --rm -e DB_PASS={WORD} mcp/db -p{WORD}",
    f"api-mcp -u admin:{WORD}",
    f"api-mcp -uadmin:{WORD}",
    f"api-mcp --user admin:{WORD}",
    f"api-mcp --user=admin:{WORD}",
    f"api-mcp --basic-auth admin:{WORD}",
    f"api-mcp admin:{WORD}",
    f"api-mcp ann@example.com:{WORD}",
    f"smb-mcp -U admin%{WORD}",
    f"api-mcp -password {WORD} -token={WORD}",
    f"api-mcp --pin {WORD} --db-pass={WORD} password={WORD}",
    f"oracle-mcp scott/{WORD}@host",
    f"oracle-mcp scott/{WORD}@10.0.0.7:1521/orcl",
    f"oracle-mcp --connect=scott/{WORD}@//host:1521/orcl",
    f"oracle-mcp jdbc:oracle:thin:scott/{WORD}@host:1521:orcl",
    f"oracle-mcp jdbc:oracle:thin:scott/{WORD}@//host/orcl",
    f"oracle-mcp oracle://scott/{WORD}@host/orcl",
    f"mysql-mcp 'root:{WORD}@tcp(db:3306)/shop'",
    f"redis-mcp redis://:{WORD}@cache",
    f"sql-mcp 'Server=db;Uid=sa;Pwd={WORD}'",
    f"sh -c 'exec mysql-mcp -p{WORD}'",
    f"sh -c 'exec api-mcp -u admin:{WORD}'",
    f"java -Ddb.password={WORD} -jar server.jar",
    f"mcp-remote https://a.test/mcp?p={WORD} -H 'X-Team: {WORD}'",
    f"db-mcp db.internal ann S3cret{WORD}",
    f"db-mcp --unheard-of '{WORD}!7'",
    f"db-mcp -p '${{DB_PASS:-{WORD}}}'",
    *(
        f"db-mcp --{name}{sign}{WORD}"
        for name in "adminpass rootpw bindpw userpass authkey masterkey dbpwd pswd pword simpin access-code".split()
        for sign in " =:"
    ),
    *(f"db-mcp {flag}scott/{WORD}" for flag in ("--connect ", "--conn=", "--connect-string ", "--db-user ", "userid=")),
    f"sqlplus-mcp scott/{WORD}",
    f"npx -y oracle-mcp scott/{WORD}",
    f"db-mcp /P:{WORD}",
    f"db-mcp upstream=admin:{WORD}",
    f"docker run -e=DB_X={WORD} mcp/db",
    f"mcp-remote https://{WORD}@a.test/mcp",
    f"mcp-remote https://a.test/mcp?sid={WORD}",
]
PLAIN_COMMANDS = [
    "db-mcp --connect localhost:5432/shop --db data/shop.db --bypass cache --hotkey f1 --keyspace shop",
    "docker run -i mcp/oracle --repo owner/name",
    "npx -y @scope/server-2@1.2.3 /data/keys ~/Projects/App2024 .",
    "npx -p @scope/server server -p 8080 -t stdio",
    "uvx -p 3.12 --from git+https://example.com/org/repo@main server==1.2 --local-timezone=Europe/Paris",
    "docker run -it --rm -p 127.0.0.1:8080:80 -u 1000:1000 -w /app -v /data:/data:ro -e DEBUG=true postgres:16-alpine",
    "docker run -i -t mcp/fetch:latest",
    "go run github.com/org/server@v1.2.0 -port 8080 -transport stdio -path=/mcp",
    "deno run -A npm:server@latest",
    "python -u server.py --max-tokens 4096 --auth=false --host localhost:9000 --user ann",
    "java -Xmx512m -Dfile.encoding=UTF-8 -jar server.jar",
    "db-mcp postgresql://localhost:5432/shop --repo owner/name",
]
SETTINGS = {
    "ENABLE_GUI": "true",
    "HEADLESS": "1",
    "USE_AUTH": "false",
    "MAX_RESULTS": "50",
    "MAX_TOKENS": "4096",
    "CACHE_TTL": "30s",
    "BROWSER": "chromium",
    "DB_HOST": "db.internal",
    "PGUSER": "ann",
    "DEFAULT_MODEL": "gpt-4o-mini",
    "GITHUB_TOOLSETS": "repos,issues",
    "API_BASE_URL": "https://api.example.com/v1",
    "NODE_OPTIONS": "--max-old-space-size=4096",
    "PYTHONIOENCODING": "utf-8",
    "ALLOWED_DIRS": "/srv/a:/srv/b",
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/account.json",
    "EMPTY": "",
}
SECRET_SETTINGS = {
    "UNHEARD_OF": WORD,
    "PGPASSWORD": WORD,
    "DATABASE": f"scott/{WORD}@host",
    "DB_USER": f"admin:{WORD}",
    "MYSQL_OPTIONS": f"-p{WORD}",
    "API_URL": f"https://ann:{WORD}@api.example.com",
    "SEARCH_URL": f"https://api.example.com/?k={WORD}",
    "CHAT_WEBHOOK_URL": f"https://chat.example.com/{WORD}",
    "TOKEN_URL": WORD,
    "CONFIG": json.dumps({"p": WORD}),
}


def server(line):
    program, *arguments = shlex.split(line)
    return {"command": f"./missing/{program}", "args": arguments}


@pytest.fixture
def init(write):
    async def run(servers, *options):
        result = await onceward("init", "--from", write("client.json", json.dumps({"mcpServers": servers})), *options)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.mark.parametrize("options", [[], ["--json"]])
async def test_no_secret_is_written_or_printed(init, options):
    servers = {f"s{number}": server(line) for number, line in enumerate(SECRET_COMMANDS)}
    servers["line"] = {"command": f"./missing -p{WORD}", "args": ["-v"], "env": SECRET_SETTINGS}

    printed = await init(servers, *options)

    assert [line for line in (printed + FILE.read_text()).split("\n") if WORD in line] == []
    assert FILE.read_text().count("command:") == len(servers)


def test_what_init_hides_is_masked_in_the_log_too():
    def is_masked(line):
        return any(WORD in secret for secret in credentials.of_server(shlex.split(line), {}))

    assert [line for line in SECRET_COMMANDS if not is_masked(line)] == []
    assert [line for line in PLAIN_COMMANDS if any(credentials.secret_arguments(shlex.split(line)))] == []


async def test_only_its_owner_can_read_the_file(init):
    await init({"a": server("server")})

    assert stat.S_IMODE(FILE.stat().st_mode) == 0o600


async def test_server_gets_its_command_back_once_the_variables_are_set(init):
    await init({"db": server(f"db -p{WORD} -u admin:{WORD} scott/{WORD}@host")})
    variables = {"DB_P": WORD, "DB_U": f"admin:{WORD}", "DB_ARGUMENT": f"scott/{WORD}@host"}

    command = load_file(FILE, environment=variables).upstreams["db"].server.command

    assert command[1:] == (f"-p{WORD}", "-u", f"admin:{WORD}", f"scott/{WORD}@host")


async def test_settings_need_no_variable(init, upstream, tools):
    servers = {f"s{number}": server(line) for number, line in enumerate(PLAIN_COMMANDS)}
    headers = {"X-MCP-Readonly": "true", "X-MCP-Toolsets": "repos,issues"}
    await init(
        servers | {"env": server("server") | {"env": SETTINGS}, "web": {"url": upstream.url, "headers": headers}}
    )

    assert [line for line in FILE.read_text().split("\n") if "${" in line] == []
    loaded = load_file(FILE, environment={}).upstreams
    assert [list(loaded[name].server.command[1:]) for name in servers] == [it["args"] for it in servers.values()]
    assert loaded["env"].server.env == SETTINGS


async def test_password_that_a_failing_server_quotes_alone_is_not_printed(write):
    script = write("server.sh", 'echo "wrong password ${2#*:}" >&2; exit 3')

    result = await onceward("init", "--", "sh", script, "-u", f"admin:{WORD}")

    assert ("wrong password ***" in result.output, WORD in result.output) == (True, False)
