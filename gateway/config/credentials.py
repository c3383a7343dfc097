"""Tells credentials from plain settings in a server's command line, environment and headers.

A value whose name and shape give no clue counts as a credential in the environment and in
headers, where most are, and as a setting on a command line, where most are not.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

REFERENCE = re.compile(r"(\$\{[^${}]+\})")
URL = re.compile(r"([A-Za-z][\w+.:-]*://)(?:([^/?#\s]*)@)?([^/?#\s]*)([^?#\s]*)(?:\?([^#\s]*))?(#\S*)?")
ASSIGNMENT = re.compile(r"(-{0,2}[\w.-]+)(=|: ?(?!//))(.+)", re.DOTALL)
SWITCH = re.compile(r"true|false|yes|no|on|off|[01]|enabled?|disabled?|none|null", re.IGNORECASE)

_SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|passphrase|passcode|credential|bearer|cookie|signature|authorization|mnemonic"
    r"|(?:api|app|access|licen[cs]e|private)_?key"
    r"|(?<![a-z])(?:keys?(?<!/keys)|auth|(?:db|pg|ssh)?pass|pwd?|pat|pin|t?otp|creds?|salt|sig|dsn|jwt|headers?)(?![a-z]))"
)
# A name may run its words together, as in --adminpass, --bindpw and --authkey.
_SECRET_ENDING = (
    r"(?:(?<!by)(?<!com)pass|p(?:ss?)?wd?|pword|psk|creds|(?<!mon)(?<!hot)(?<!sort)(?<!/)keys?|(?<!s)pin"
    r"|(?:access|auth|security)[-_]?code|^-*(?:snmp[-_]?)?community)[0-9]*(?![a-z])"
)
_SECRET_NAME = re.compile(f"{_SECRET_WORD}|{_SECRET_ENDING}", re.IGNORECASE)
_SECRET_PARAMETERS = {"p", "k", "t", "code", "login", "session", "sid"}
_NAMES_NO_SECRET = re.compile(
    r"^--no-|[-_](file|path|dir|type|mode|method|provider|ttl|limit|timeout|url|uri|endpoint)$|(max|min)\w*[-_]tokens$",
    re.IGNORECASE,
)
_SECRET_INSIDE = re.compile(rf"""{_SECRET_WORD}\w*["']?\s*[:=\s]\s*\S""", re.IGNORECASE)
# user:password@host, and Oracle's user/password@host. What follows a package's @ is a version.
_LOGIN = re.compile(
    r"(?<!npm)(?<!jsr)(?<=[^/\s]):[^/\s]+@(?!sha256:)"
    r"|(?<![\w@./-])[\w$#]+/[^@\s]+@(?!(?:sha256:\w+|[~^v]?\d+(?:\.\d+){0,2}(?:-\S*)?|latest|next|main|master)(?:\s|$))"
)
# A password with a character in it that ends a URL's host, or one after a slash in place of a colon.
UNESCAPED_LOGIN = re.compile(r"://[^/@:\s]*:(?![0-9]+[/?])[^@\s]*[/?#][^@\s]*@|://(?!localhost/)\w+/[^/?@\s]+@")
# A password before the host. Over HTTP, a user name alone may be a token.
_URL_SECRET = re.compile(r"(https?://|[^/]*//[^/?#]*:)[^/?#]*@", re.IGNORECASE)
_KNOWN_TOKEN = re.compile(r"(?<![A-Za-z0-9])([sr]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|eyJ|AKIA|AIza)[\w-]{8}")
_RANDOM = re.compile(
    r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}|[A-Za-z]{28}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-"
)
_PATH = re.compile(r"(/|\.\.?(/|$)|~(/|$)|[A-Za-z]:[\\/]|\$\{(workspaceFolder|userHome)\})[^=?\n]*")
_FILE = re.compile(r"[\w./-]+\.[a-z][a-z0-9]{0,5}")
_NUMBER = re.compile(r"-?[0-9]{1,9}(\.[0-9]+){0,3}(ms|[smhd]|[kmg]i?b?)?", re.IGNORECASE)
_PORTS = re.compile(r"(([0-9.]+|localhost):)?([0-9]{2,5}:)?[0-9]{2,5}(/tcp|/udp)?|[0-9]\.[0-9]{1,2}")
_COMMON_VALUE = re.compile(
    r"auto|default|all|always|never|debug|trace|info|warn(ing)?|error|silent|verbose|dev(elopment)?|prod(uction)?|test"
    r"|staging|sandbox|local(host)?|stdio|sse|https?|streamable-http|json|yaml|text|markdown|utf-?8|dark|light"
    r"|chrom(e|ium)|firefox|webkit|read-?(only|write)|std(in|out|err)|application/json|text/event-stream",
    re.IGNORECASE,
)
_NAMES_A_PATH = re.compile(r"(PATH|DIR|DIRECTOR(Y|IE)|FOLDER|FILE|ROOT|HOME|CONFIG|CERT|BUNDLE)S?$", re.IGNORECASE)
_NAMES_A_SETTING = re.compile(
    r"(^|_|^PG)(LEVEL|DEBUG|LOG|MODE|ENV|ENVIRONMENT|PORT|REGION|ZONE|TZ|TIMEZONE|LANG|LANGUAGE|LOCALE|TIMEOUT|HOST"
    r"|HOSTNAME|DOMAIN|ORIGIN|PROXY|NAME|USER|USERNAME|EMAIL|DATABASE|SCHEMA|TABLE|BUCKET|NAMESPACE|PROJECT|PROFILE|ORG"
    r"|OWNER|REPO|BRANCH|MODEL|PROVIDER|FORMAT|ENCODING|TRANSPORT|PROTOCOL|TYPE|METHOD|VERSION|THEME|BROWSER|TOOL"
    r"|TOOLSET|FEATURE|COMMAND|OPTION|CURRENCY|COUNTRY|UNIT|ACCEPT)S?$"
    r"|-(LANGUAGE|TYPE|VERSION|REGION|TOOLS|TOOLSETS|FEATURES)$|USER.AGENT$",
    re.IGNORECASE,
)
_NAMES_A_SECRET_URL = re.compile(r"HOOK|SIGNED|INVITE", re.IGNORECASE)
_NAMES_A_SECRET_NUMBER = re.compile(r"(CODE|CV[CV]|ACCOUNT|NUMBER)$", re.IGNORECASE)
_SETTING = re.compile(r"[\w.,:/*@+= -]{1,200}")

# mysql, sqlcmd, redis-cli, the LDAP tools and many more take a password or a key by one of these.
_SECRET_LETTERS = "pPawkKst"
_WORDS_AFTER_ONE_DASH = re.compile(
    r"-(port|path|pro(xy|file|ject|tocol)|pretty|plugins?|addr(ess)?|all|allow\w*|api|app|work(dir|space|ers)|watch"
    r"|kube\w+|serve[r]?|stdio|sse|ssl|silent|source|transport|tags?|timeout|tools\w*|tls|trace|ti)(=.*|-.*)?"
)
_LOGIN_FLAG = re.compile(r"-[uU]|--?([\w-]*(user|username|userid|login|logon)|account|basic)", re.IGNORECASE)
# Oracle's user/password looks like owner/repository, so only a flag or a program's name gives it away.
_SLASH_LOGIN = re.compile(r"(?!localhost/)[A-Za-z][\w$#]*/[^/]+")
_CONNECT_FLAG = re.compile(r"-c|--?([\w-]*conn(ect(ion)?)?([-_]?str(ing)?)?|db|database|target|oracle)", re.IGNORECASE)
_ORACLE_PROGRAM = re.compile(r"oracle|sqlplus|sqlcl|sqlldr|\b(sql|rman|expdp|impdp)$", re.IGNORECASE)
_IDS = re.compile(r"[0-9]+:[0-9]+|root:root")
# What follows the colon of an image, a host or an entry point.
_AFTER_A_NAME = re.compile(
    r"v?[0-9]{1,5}(\.[0-9]+)*([-/][\w./-]*)?|[/@].*|(latest|main|stable|edge|dev|local|lts|alpine|slim|app|mcp|server"
    r"|start|stdio|ro|rw)(-[\w.-]+)?"
)
_LAUNCHERS = {"npx", "bunx", "pnpx", "uvx", "uv", "pipx", "docker", "podman", "npm", "cargo"}
_PACKAGE = re.compile(r"@?[a-z0-9][a-z0-9_./-]*([@:=]=?[a-z0-9.^~-]+)?")


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))) and not _NAMES_NO_SECRET.search(name)


def looks_random(text: str) -> bool:
    text = REFERENCE.sub(" ", text)
    return bool(_KNOWN_TOKEN.search(text) or _RANDOM.search(text))


def holds_a_secret(text: str) -> bool:
    """Whether the text has a token, a login, a named secret or a word that looks like a password."""
    bare = REFERENCE.sub("", text)
    if looks_random(text) or _SECRET_INSIDE.search(bare) or _LOGIN.search(bare) or UNESCAPED_LOGIN.search(bare):
        return True
    return any(map(_looks_like_a_password, re.findall(r"[A-Za-z0-9!#$%&]+", re.sub("%[0-9A-F]{2}", " ", bare))))


def _looks_like_a_password(word: str) -> bool:
    if len(word) < 6 or not re.search("[A-Za-z]", word):
        return False
    mixed = all(re.search(kind, word) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return mixed or bool(re.search(r"[0-9][A-Za-z]+[0-9]|\w[!#$%&]", word))


def is_a_path(text: str) -> bool:
    """Whether the text is a file path, and not base64 or a login that starts with a slash."""
    if not _PATH.fullmatch(text) or _KNOWN_TOKEN.search(text):
        return False
    return os.path.exists(text) or not (_LOGIN.search(text) or "+" in text or _SECRET_INSIDE.search(text))


def is_a_setting(name: str, value: str) -> bool:
    """Whether the name and value of a variable or a header show that it is no secret."""
    if SWITCH.fullmatch(value) or not value:
        return True
    if names_a_secret(name):
        return is_a_path(value) and bool(_FILE.fullmatch(value.lstrip("~")) or os.path.isfile(value))
    if found := URL.fullmatch(value):
        return not (found[2] or found[5] or found[6] or _NAMES_A_SECRET_URL.search(name) or holds_a_secret(value))
    if _NAMES_A_PATH.search(name):
        return is_a_path(value) or (bool(re.fullmatch(r"[\w-]*[./][\w./-]*", value)) and not holds_a_secret(value))
    if is_a_path(value):
        return os.path.exists(value) or bool(_FILE.fullmatch(value.lstrip("~")))
    if value.isdigit() and _NAMES_A_SECRET_NUMBER.search(name):
        return False
    if all(_NUMBER.fullmatch(part) or _COMMON_VALUE.fullmatch(part) for part in re.split(", ?", value)):
        return True
    named = _NAMES_A_SETTING.search(name) and _SETTING.fullmatch(value)
    return bool(named) and not any(secret_arguments(["", *value.split()]))


def _split_attached(word: str) -> tuple[str, str] | None:
    """A one-letter flag and the secret that is written right after it, as in `-pPASSWORD`."""
    if not re.fullmatch(r"-[A-Za-z].+", word, re.DOTALL) or _WORDS_AFTER_ONE_DASH.fullmatch(word):
        return None
    flag, value = word[:2], word[2:]
    named = re.fullmatch(r"-(password|passwd|pass|pwd?|token|secret|key|auth|api-?key)(-[a-z-]+)?(=.*)?", word)
    if named or re.fullmatch(r"[A-Za-z]{1,2}", value):
        return None
    return (flag, value) if _flag_takes_a_secret(flag, value.removeprefix("=")) else None


def _flag_takes_a_secret(flag: str, value: str, *, of_launcher: bool = False) -> bool:
    """`of_launcher`: the flag is given to a program such as npx or docker, whose one-letter flags name packages."""
    if _LOGIN_FLAG.fullmatch(flag):
        is_script = _FILE.fullmatch(value) or is_a_path(value)
        return bool(re.search(r"[:/%]", value)) and not (is_script or _IDS.fullmatch(value))
    if _CONNECT_FLAG.fullmatch(flag) and _is_slash_login(value):
        return True
    if len(flag) == 2 and flag[1] in _SECRET_LETTERS:
        known = _PORTS.fullmatch(value) or _COMMON_VALUE.fullmatch(value) or SWITCH.fullmatch(value)
        named = is_a_path(value) or URL.fullmatch(value) or (of_launcher and _PACKAGE.fullmatch(value))
        return not (known or named or re.fullmatch("-[A-Za-z]", value))
    return names_a_secret(flag) and "header" not in flag.lower() and not SWITCH.fullmatch(value)


def _is_slash_login(word: str) -> bool:
    return bool(_SLASH_LOGIN.fullmatch(word)) and not (_FILE.fullmatch(word) or os.path.exists(word))


def is_secret_parameter(name: str, value: str) -> bool:
    """Whether the name of a URL's query parameter marks its value as a secret."""
    return (names_a_secret(name) or name in _SECRET_PARAMETERS) and not SWITCH.fullmatch(value)


def is_secret_alone(word: str) -> bool:
    """Whether an argument that no flag marks holds a secret. It may be a whole command line, as after `sh -c`."""
    if os.path.exists(word):
        return False
    if len(words := word.split()) > 1 and any(secret_arguments(["", *(part.strip("\"'") for part in words)])):
        return True
    if is_a_path(word):
        return False
    word = re.sub(r"@sha256:\w+$|^-X[a-z]+[0-9]+[A-Za-z]$", "", word)
    pair = re.fullmatch(r"(?!(?:npm|jsr|github|file):)[\w-]{2,}(?:@[\w.-]+)?:(\S+)", REFERENCE.sub("1", word))
    return holds_a_secret(word) or bool(pair and not _AFTER_A_NAME.fullmatch(pair[1]))


class ArgumentKind(Enum):
    PLAIN = auto()
    FLAG_VALUE = auto()
    """A secret, by the flag before it."""
    ATTACHED = auto()
    """A secret that is written right after a one-letter flag."""
    UNMARKED = auto()
    """A secret, by its own shape."""
    ASSIGNED = auto()
    """The value of a variable or a header: a secret unless `is_a_setting`."""
    URL = auto()
    """Some of its parts may be secrets."""


@dataclass(frozen=True)
class CommandArgument:
    """One word of a command line, which is `prefix + value`. Only the value can hold a secret."""

    kind: ArgumentKind
    prefix: str
    value: str
    name: str = ""
    """The flag, variable or header that the value is for."""


def classify_arguments(command: Sequence[str]) -> Iterator[CommandArgument]:
    """Classifies each word after the program. `init` and the log's masking both go by this."""
    of_launcher, of_oracle = os.path.basename(command[0]) in _LAUNCHERS, bool(_ORACLE_PROGRAM.search(command[0]))
    for before, word in itertools.pairwise(["", *command[1:]]):
        is_flag = re.fullmatch(r"-[\w-]+", before) and not _split_attached(before)
        flag = before if is_flag and not word.startswith("--") else ""
        if of_oracle and not (flag or of_launcher) and _is_slash_login(word):
            yield CommandArgument(ArgumentKind.UNMARKED, "", word)
        else:
            yield _classify(flag, "", word, of_launcher=of_launcher)
        of_oracle = of_oracle or bool(_ORACLE_PROGRAM.search(word))
        # The launcher's own flags end at the package or the image.
        takes_no_value = flag in ("", "-y", "--yes", "-i", "-t", "-it", "--rm", "--init", "-q")
        if takes_no_value and not word.startswith("-") and word not in ("run", "exec", "tool", "x"):
            of_launcher = False


def _classify(flag: str, prefix: str, word: str, *, of_launcher: bool = False) -> CommandArgument:
    if flag and _flag_takes_a_secret(flag, word, of_launcher=of_launcher):
        return CommandArgument(ArgumentKind.FLAG_VALUE, prefix, word, flag)
    if attached := _split_attached(word):
        return CommandArgument(ArgumentKind.ATTACHED, prefix + attached[0], attached[1], attached[0])
    if URL.fullmatch(word):
        return CommandArgument(ArgumentKind.URL, prefix, word)
    if (assigned := ASSIGNMENT.fullmatch(word)) and not looks_random(assigned[1]):
        name, sign, value = assigned.groups()
        if flag in ("-e", "--env", "-H") or names_a_secret(flag) or (names_a_secret(name) and sign == "="):
            return CommandArgument(ArgumentKind.ASSIGNED, prefix + name + sign, value, name)
        if name.startswith("-") and sign == "=":
            return _classify(name, prefix + name + sign, value)
    secret = "header" in flag.lower() or is_secret_alone(word) or _assigned_secret(word)
    return CommandArgument(ArgumentKind.UNMARKED if secret else ArgumentKind.PLAIN, prefix, word)


def _assigned_secret(word: str) -> str | None:
    """The secret value in a word such as `userid=scott/tiger`, `--adminpass:tiger` or `/P:tiger`."""
    if not (assigned := ASSIGNMENT.fullmatch(word.removeprefix("/"))):
        return None
    name, value = assigned[1].lstrip("-"), assigned[3]
    flag = f"-{name}" if word.startswith("/") else f"--{name}"
    return value if _flag_takes_a_secret(flag, value) or is_secret_alone(value) else None


def secret_arguments(command: Sequence[str]) -> Iterator[str]:
    """The arguments, or the values in them, that hold a secret."""
    for argument in classify_arguments(command):
        value = argument.value
        match argument.kind:
            case ArgumentKind.ASSIGNED:
                secret = not is_a_setting(argument.name, value)
            case ArgumentKind.URL:
                secret = is_secret_alone(value) or any(_secret_parameters(value)) or bool(_URL_SECRET.match(value))
            case kind:
                secret = kind is not ArgumentKind.PLAIN
        if secret:
            yield value


def _secret_parameters(url: str) -> Iterator[str]:
    return (value for name, value in re.findall(r"[?&]([^=&#]+)=([^&#]+)", url) if is_secret_parameter(name, value))


def of_server(command: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """What must not be logged of a stdio server's set-up, whole and in the parts that a server may quote alone."""
    found = {*secret_arguments(command), *(value for name, value in env.items() if not is_a_setting(name, value))}
    # Whatever its shape, a secret of the gateway's own environment may have been put in an argument.
    inherited = (value for name, value in os.environ.items() if not is_a_setting(name, value))
    found |= {value for value in inherited if any(value in word for word in command[1:])}
    return found | {*env.values()} | {part for secret in found for part in _parts_of(secret)}


def _parts_of(secret: str) -> Iterator[str]:
    if UNESCAPED_LOGIN.search(secret):
        yield from re.findall(r"://[^:/]*[:/](\S+)@", secret)
    elif url := URL.fullmatch(secret):
        yield (url[2] or "").partition(":")[2] or url[2] or ""
        yield from filter(holds_a_secret, re.split("[/;]", f"{url[3]}{url[4]}"))
        yield from _secret_parameters(secret)
    elif login := re.fullmatch(r"(?:\S*?:)??[\w.@-]+[:/%](?!//)([^@\s]+)(@\S*)?", secret):
        yield login[1]
    yield re.sub(r"^(Bearer|Basic|Token) +", "", secret)
    pairs = re.findall(r"""([\w-]+)["']?\s*[:=]\s*["']?([^\s"';&,]+)""", secret)
    yield from (value for name, value in pairs if names_a_secret(name))
    if value := _assigned_secret(secret):
        yield from (value, *_parts_of(value))
    if len(words := secret.split()) > 1:
        yield from secret_arguments(["", *(word.strip("\"'") for word in words)])
