"""The words by which a tool's name, description and arguments say what it does."""

import re
import unicodedata
from enum import IntEnum


class Kind(IntEnum):
    """What a call does, in order of rising caution."""

    READS = 0
    SETS = 1
    RUNS = 2
    """It acts, and the same call is often meant again."""
    WRITES = 3
    """It writes, and the same call may or may not be meant again."""
    ADDS = 4


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Verbs that only read. The second set's are nouns too, so they may be what another verb acts on: `archive_list`.
READ_VERBS = word_set("""
    get fetch read retrieve describe show find lookup inspect explain analyze analyse summarize summarise calculate
    compute compare parse extract validate detect identify classify recommend suggest predict explore browse discover
    enumerate examine determine translate transcribe recognize geocode encode decode tokenize visualize
    diagnose assess investigate introspect decompile disassemble autocomplete pwd observe hget hgetall lrange smembers
    locate peek grep ls cat whoami wait sleep await think subtract multiply divide simplify differentiate
    obtener obtiene buscar busca listar consultar consulta mostrar muestra leer obter obtem calcular calcula
    obtenir obtient recuperer recupere chercher rechercher recherche lister lire afficher affiche
    abrufen suchen sucht lesen liest anzeigen zeigt liefert auflisten
    получить получает найти поиск показать возвращает
""")
READ_VERBS_AND_NOUNS = word_set("""
    list search query view check count preview diff estimate forecast screenshot scrape poll ping tail stat glob sum
    match aggregate measure scan audit research crawl trace
""")
READ_NOUNS = word_set("""
    info information status details detail stats statistics summary overview history metadata schema tree logs help
    docs documentation readme changelog version versions health metrics usage analysis analytics insights trends
    trending ranking rankings news headlines weather directions distance distances matrix elevation price prices
    balance balances quote quotes time date exists similarity detection prompt instructions guide examples explorer
    inspector analyzer viewer finder calculator validator checker reader progress output results orderbook blame
    definition references diagnostics dependencies capabilities availability coordinates recommendations
    healthcheck dryrun reputation sentiment
""")
# A name that starts like this asks a question.
QUESTIONS = word_set("is has can what which who when where why how current latest recent top nearby my")
# Verbs that only read when they have one of these objects. With another, they write or are in doubt.
PICTURES = word_set("chart graph diagram plot map mindmap cloud visualization mermaid qrcode")
_FORMATS = word_set("time timezone date timestamp unit units temperature color colour text markdown json yaml html csv")
READS_WITH = {
    "generate": PICTURES - {"cloud"} | word_set("wordcloud uuid random hash sql"),
    "render": PICTURES | _FORMATS,
    "convert": _FORMATS | word_set("coordinates base64"),
    "format": word_set("json date time sql"),
    "resolve": word_set("id name library domain dns host hostname path url symbol address handle"),
    "test": word_set("connection connectivity regex"),
    "take": word_set("screenshot"),
    "capture": word_set("screenshot screen"),
    "build": word_set("context"),
    "ask": word_set("docs documentation wiki ai llm model gpt chatgpt openai claude gemini perplexity deepseek"),
    "verify": word_set("signature checksum hash syntax proof"),
    "solve": word_set("equation equations system math"),
    "recall": word_set("memory memories context"),
    "print": word_set("env environment"),
}

_WRITE_VERBS = {
    Kind.SETS: """
        set update modify patch upsert overwrite rename delete remove erase destroy drop purge clear reset enable
        disable activate deactivate turn switch select deselect configure customize lock unlock mute unmute star unstar
        pin unpin follow unfollow unsubscribe block unblock mark unmark assign unassign archive unarchive hide unhide
        open close reopen stop pause resume connect disconnect login logout install uninstall ensure format highlight
        resize scale protect unprotect revoke dismiss focus download unlink unset tag untag label init
    """,
    Kind.RUNS: """
        click doubleclick tap swipe scroll hover press drag navigate goto reload compile lint typecheck pytest
    """,
    Kind.WRITES: """
        write save store put edit change replace move copy clone duplicate upload import export sync merge push pull
        commit rebase revert rollback undo redo restore backup apply start begin launch spawn restart reboot shutdown
        kill terminate abort trigger deploy redeploy release build rebuild generate regenerate render convert toggle
        increment decrement increase decrease adjust rotate renew refresh extend upgrade downgrade migrate ingest index
        process handle manage perform do run exec execute eval evaluate call invoke request retry rerun resend replay
        approve reject accept decline deny confirm complete finish finalize resolve acknowledge ack escalate grant
        authorize verify sign attach detach link join leave subscribe enroll ban kick claim redeem receive consume pop
        dequeue acquire allocate take make new play skip checkout checkin setup fix repair prune truncate flush wipe
        trash cleanup clean log record report track capture remember memorize forget react like vote upvote rate flag
        review reschedule forward share void split swap exchange return stake unstake burn bridge lend borrow repay
        print draw fill type insert test ask raise file suspend promote transition reassign populate reindex
        mutate alter bump settle hold give use spend consolidate load seed end exit enter answer mkdir rm mv cp touch
        arrange initialize optimize annotate recreate prepare control compose speak say respond alert contact solve
        recall train simulate deduct
        actualizar actualiza modificar eliminar elimina borrar guardar guarda atualizar excluir salvar ejecutar
        modifier supprimer supprime enregistrer loschen loscht speichern speichert andern aktualisieren
        удалить удаляет обновить обновляет сохранить изменить
    """,
    Kind.ADDS: """
        create add append prepend send post publish submit reply comment notify invite email mail message sms tweet
        retweet broadcast announce dispatch emit enqueue dial pay charge refund bill invoice transfer wire remit
        withdraw deposit debit credit topup payout disburse reimburse donate tip buy sell purchase trade bid mint order
        place book reserve schedule cancel ship fulfill fulfil issue register signup provision fork remind award
        gift fund airdrop hire rent bet rsvp
        crear crea enviar envia pagar paga comprar reservar agregar anadir publicar cancelar criar cria adicionar
        creer cree envoyer envoie payer acheter reserver ajouter ajoute publier annuler
        erstellen erstellt senden sendet bezahlen kaufen buchen bucht bestellen hinzufugen stornieren
        создать создает отправить отправляет оплатить купить добавить добавляет
    """,
}
WRITE_VERBS = {verb: kind for kind, verbs in _WRITE_VERBS.items() for verb in verbs.split()}
# Write verbs that are as often a noun or an adjective: `order_list`, `list_open_issues`.
ALSO_NOUNS = word_set("""
    patch switch lock star pin block archive open close format highlight scale focus download tag label login drop
    click press lint store change copy clone duplicate upload import export sync merge push pull commit backup start
    launch trigger deploy release build index process handle run call request grant sign link claim new play checkout
    checkin setup fix trash log record report track capture like vote rate flag review forward share split swap
    exchange return stake bridge print draw type test file transition hold use spend move leave upgrade rollback
    post reply comment invite email mail message sms tweet broadcast charge refund bill invoice transfer wire deposit
    debit credit payout tip purchase trade bid mint order place book reserve schedule ship issue fork register ask
    complete signup turn eval load seed end exit answer control compose alert contact train award gift fund airdrop rent
    bet recall
""")
# Those of them that are hardly ever a verb after a name's first word.
MOSTLY_NOUNS = word_set("""
    log report rate index file type build store play block tag label release record review test process
    format request issue load end train fund contact control highlight
""")
# Wherever one of these stands in a name, the tool is not taken for a read: `get_create_token`.
NEVER_IN_A_READ = word_set(
    "create send delete remove replace insert append pay submit publish buy sell withdraw consume"
)
# These leave the meaning to their object: `run_tests`, `run_search`, `run_payroll`.
LIGHT_VERBS = word_set("run exec execute eval evaluate perform do invoke call")

CODE = word_set("""
    command commands cmd shell bash sh zsh powershell terminal cli ssh script code snippet python py javascript js
    typescript node ruby applescript osascript repl cell notebook test tests suite pytest lint linter build make npm
    expression interpreter
""")
SHELLS = word_set("shell bash sh zsh powershell terminal repl python interpreter tmux exec")
BROWSERS = word_set("browser playwright puppeteer selenium webdriver mouse keyboard")
JOBS = word_set("job jobs workflow pipeline task container pod instance migration migrations campaign scheduled cron")
SQL = word_set("""
    sql sqlite postgres postgresql pg mysql mariadb mssql tsql oracle duckdb clickhouse bigquery snowflake redshift
    psql athena trino databricks database db
""")
# A change to one of these can cost money, or be counted, each time.
MONEY = word_set("""
    payment payments payroll payout order orders trade trades transfer transfers transaction transactions tx swap
    refund charge invoice bill billing subscription reservation booking flight flights purchase cart balance credit
    credits funds money wallet position positions inventory stock quantity points dispute shipment loan coupon paid
""")
# Setting one of these makes another each time.
MADE_ANEW = word_set("""
    reminder timer alarm alert password secret token key account ticket case issue incident request pullrequest pr
    session meeting appointment event bid mfa
""")
# "Updating" one of these adds to it.
RUNNING_TOTALS = word_set("log journal counter score tally attendance calendar")
# These name another thing each time.
RELATIVE = word_set("next previous prev last first oldest newest latest random")
QUEUED = word_set("job task message item id number ticket token key address sequence value event work")
# Things of which an agent often makes the same one again: after dropping it, or further down a document.
REMADE = word_set("""
    table index view schema database branch file directory folder sheet worksheet workbook document session sandbox
    container tab window paragraph heading slide row rows column shape break line text image picture chart cell
    rectangle layer breakpoint
""")
MATHEMATICS = word_set("""
    numbers integer integers sum product quotient remainder modulo power exponent exponential root sqrt logarithm log
    absolute round factorial prime mean median variance deviation sine cosine tangent sin cos tan radians divisor
""")
PLACES = word_set("path filepath filename file dir directory")
PREPOSITIONS = word_set("to with from in into for on by at")
AWAITED = word_set("status wait await sleep poll progress ping health tail output logs ready done result job jobs")

_PHRASES = {
    ("check", "out"): "checkout",
    ("check", "in"): "checkin",
    ("check", "off"): "complete",
    ("get", "rid"): "delete",
    ("for", "sale"): "sell",
    ("look", "up"): "lookup",
    ("http", "head"): "get",
    ("http", "options"): "get",
    ("responds", "with"): "returns",
    ("log", "in"): "login",
    ("log", "out"): "logout",
    ("sign", "up"): "signup",
    ("set", "up"): "setup",
    ("top", "up"): "topup",
    ("roll", "back"): "rollback",
    ("shut", "down"): "shutdown",
    ("go", "to"): "goto",
    ("go", "back"): "navigate",
    ("go", "forward"): "navigate",
    ("pull", "request"): "pullrequest",
    ("merge", "request"): "pullrequest",
    ("order", "book"): "orderbook",
    ("select", "query"): "search",
    ("follow", "up"): "remind",
    ("turn", "in"): "submit",
    ("scale", "up"): "increase",
    ("scale", "out"): "increase",
    ("scale", "down"): "decrease",
    ("stop", "loss"): "order",
    ("press", "release"): "release",
    ("dry", "run"): "dryrun",
    ("read", "only"): "readonly",
    ("word", "cloud"): "wordcloud",
    ("qr", "code"): "qrcode",
    ("my", "sql"): "mysql",
    ("sq", "lite"): "sqlite",
    ("graph", "ql"): "graphql",
    ("big", "query"): "bigquery",
    ("java", "script"): "javascript",
}
# Chinese, Japanese and Korean put no spaces around a verb, so each is found in the text and read as an English one.
_UNSPACED = {
    "get": "获取 獲取 查询 查詢 搜索 搜尋 查找 检索 读取 列出 查看 显示 返回 计算 分析 解析 推荐 "
    "取得 検索 一覧 表示 조회 검색",
    "create": "创建 創建 新建 新增 添加 追加 作成 생성 추가",
    "send": "发送 發送 发布 提交 送信 投稿 전송 발송",
    "pay": "支付 付款 转账 下单 购买 退款 预订 扣款 送金 購入 予約 결제 송금",
    "delete": "删除 刪除 移除 清空 削除 삭제",
    "write": "写入 保存 修改 更新 设置 上传 取消 标记 変更 수정 저장",
    "execute": "执行 実行 실행",
    "and": "并且 并 並 然后 同时",
}
_ENGLISH_FOR = {word: english for english, words in _UNSPACED.items() for word in words.split()}
_UNSPACED_WORD = re.compile("|".join(_ENGLISH_FOR))
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def words_of(text: str) -> list[str]:
    """The words of a name or a sentence, in lower case and without accents. A phrase such as `check_out` is one."""
    if not text.isascii():
        text = _UNSPACED_WORD.sub(lambda found: f" {_ENGLISH_FOR[found[0]]} ", text)
        # An invisible character must not split a verb into two words that mean nothing.
        text = "".join(it for it in unicodedata.normalize("NFKD", text) if unicodedata.category(it) not in ("Mn", "Cf"))
    words: list[str] = []
    for word in re.findall(r"[^\W_]+", _WORD_START.sub(" ", text).lower()):
        if words and (words[-1], word) in _PHRASES:
            words[-1] = _PHRASES[words[-1], word]
        else:
            words.append(word)
    return words


def is_read_verb(word: str) -> bool:
    return word in READ_VERBS or word in READ_VERBS_AND_NOUNS


def looks_like_a_verb(word: str) -> bool:
    """Whether a word that is in no list is built like a verb: `anonymize`, `unmerge`."""
    derived = re.fullmatch(r"(?:un|re|de|pre|auto)(.{4,})", word)
    return bool(derived and derived[1] in WRITE_VERBS) or (len(word) > 6 and word.endswith(("ize", "ify")))


def is_plain_write_verb(word: str) -> bool:
    return word in WRITE_VERBS and word not in ALSO_NOUNS
