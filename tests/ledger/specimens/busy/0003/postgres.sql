CREATE TABLE alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE approvals (
    operation text NOT NULL,
    round integer NOT NULL,
    status text NOT NULL,
    asked_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    digest text NOT NULL,
    binding bytea NOT NULL,
    terms text NOT NULL,
    decided_by text,
    decided_at bigint,
    shown_at bigint,
    note text,
    formality boolean,
    sealed_by text,
    evidence bytea
);
CREATE TABLE bookmarks (
    source text NOT NULL,
    "position" bigint NOT NULL,
    at bigint NOT NULL
);
CREATE TABLE calls (
    id bigint NOT NULL,
    run text NOT NULL,
    at bigint NOT NULL,
    upstream text NOT NULL,
    tool text NOT NULL,
    content bytea NOT NULL,
    result bytea,
    kind text,
    decision text NOT NULL,
    reason text,
    cause text,
    failed boolean NOT NULL,
    effect text,
    rule text,
    operation text,
    step text,
    trace_id text,
    loop text,
    sealed_by text,
    captured bytea
);
CREATE SEQUENCE calls_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE calls_id_seq OWNED BY calls.id;
CREATE TABLE charges (
    operation text NOT NULL,
    scope bytea NOT NULL,
    expires_at bigint NOT NULL,
    amount text NOT NULL
);
CREATE TABLE compensations (
    run text NOT NULL,
    due_at bigint NOT NULL,
    tries integer NOT NULL
);
CREATE TABLE events (
    id bigint NOT NULL,
    operation text NOT NULL,
    at bigint NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    actor text,
    run text,
    note text
);
CREATE SEQUENCE events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE events_id_seq OWNED BY events.id;
CREATE TABLE failure_classes (
    run text NOT NULL,
    failure text NOT NULL,
    name text NOT NULL,
    actor text NOT NULL
);
CREATE TABLE heirs (
    operation text NOT NULL,
    digest bytea NOT NULL,
    heir text NOT NULL
);
CREATE TABLE holds (
    scope bytea NOT NULL,
    operation text NOT NULL
);
CREATE TABLE hours (
    start bigint NOT NULL,
    writes bigint NOT NULL,
    duplicates bigint NOT NULL,
    unknowns bigint NOT NULL,
    loops bigint NOT NULL,
    spend bigint NOT NULL
);
CREATE TABLE identities (
    digest bytea NOT NULL,
    operation text NOT NULL,
    fingerprint bytea NOT NULL,
    "window" bigint,
    bound_at bigint NOT NULL
);
CREATE TABLE looks (
    id bigint NOT NULL,
    operation text NOT NULL,
    probe text NOT NULL,
    answer text NOT NULL,
    detail text,
    rule text NOT NULL,
    at bigint NOT NULL,
    last_at bigint NOT NULL,
    times integer NOT NULL
);
CREATE SEQUENCE looks_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE looks_id_seq OWNED BY looks.id;
CREATE TABLE mcp_sessions (
    id bytea NOT NULL,
    principal text NOT NULL,
    program text NOT NULL,
    server text NOT NULL,
    listed boolean NOT NULL,
    lane text NOT NULL,
    state text NOT NULL,
    changed_at bigint NOT NULL
);
CREATE TABLE memberships (
    run text NOT NULL,
    operation text NOT NULL,
    step text,
    fence bytea
);
CREATE TABLE meters (
    scope bytea NOT NULL,
    expires_at bigint NOT NULL,
    refund text NOT NULL,
    amount text NOT NULL
);
CREATE TABLE notices (
    id text NOT NULL,
    endpoint text NOT NULL,
    at bigint NOT NULL,
    kind text NOT NULL,
    facts text NOT NULL,
    tries integer NOT NULL,
    due_at bigint NOT NULL
);
CREATE TABLE observations (
    upstream text NOT NULL,
    tool text NOT NULL,
    would text NOT NULL,
    count bigint NOT NULL,
    last_at bigint NOT NULL,
    last_run text
);
CREATE TABLE operations (
    id text NOT NULL,
    principal text NOT NULL,
    upstream text NOT NULL,
    tool text NOT NULL,
    effect text NOT NULL,
    run text NOT NULL,
    key text,
    step text,
    content bytea NOT NULL,
    identity bytea NOT NULL,
    shape text NOT NULL,
    on_unknown text NOT NULL,
    "window" bigint,
    trace_id text,
    span_id text,
    created_at bigint NOT NULL,
    rule text NOT NULL,
    owners text,
    undoes text,
    forwarded text,
    first_sent_at bigint NOT NULL,
    state text NOT NULL,
    revision integer NOT NULL,
    changed_at bigint NOT NULL,
    detail text,
    owner text,
    attempt text NOT NULL,
    sent_at bigint NOT NULL,
    fallback text NOT NULL,
    session bytea NOT NULL,
    request text NOT NULL,
    expects bytea,
    task bytea,
    probed boolean NOT NULL,
    gate boolean NOT NULL,
    checked text NOT NULL,
    accepted_by text,
    due_at bigint,
    looks integer NOT NULL,
    has_result boolean NOT NULL,
    pruned boolean NOT NULL,
    heard boolean NOT NULL,
    maybe_heard boolean NOT NULL,
    invited integer NOT NULL,
    open_content bytea,
    open_shape bytea,
    server text,
    headers text,
    cancelled boolean DEFAULT false NOT NULL,
    error text,
    repeats text,
    inherited_key text,
    inherited_since bigint,
    subjects bytea,
    erased boolean DEFAULT false NOT NULL,
    CONSTRAINT sent_has_an_owner CHECK (((state <> 'sent'::text) OR (owner IS NOT NULL)))
);
CREATE TABLE payloads (
    operation text NOT NULL,
    kind text NOT NULL,
    sealed_by text,
    data bytea NOT NULL
);
CREATE TABLE plans (
    run text NOT NULL,
    by_operator boolean NOT NULL,
    sealed_by text,
    data bytea NOT NULL,
    ended text,
    declared_at bigint,
    pruned text
);
CREATE TABLE principal_costs (
    principal text NOT NULL,
    model text NOT NULL,
    share text NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_creation_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    unpriced bigint NOT NULL,
    reports bigint NOT NULL,
    cost text NOT NULL,
    saved text NOT NULL
);
CREATE TABLE read_tasks (
    task bytea NOT NULL,
    principal text NOT NULL,
    at bigint NOT NULL
);
CREATE TABLE replicas (
    id text NOT NULL,
    lease_ends bigint NOT NULL
);
CREATE TABLE run_costs (
    run text NOT NULL,
    model text NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_creation_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    unpriced bigint NOT NULL,
    reports bigint NOT NULL,
    cost text NOT NULL,
    saved text NOT NULL
);
CREATE TABLE run_events (
    id bigint NOT NULL,
    run text,
    at bigint NOT NULL,
    kind text NOT NULL,
    actor text,
    subject text,
    note text
);
CREATE SEQUENCE run_events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE run_events_id_seq OWNED BY run_events.id;
CREATE TABLE run_marks (
    run text NOT NULL,
    mark text NOT NULL
);
CREATE TABLE run_traces (
    trace text NOT NULL,
    run text NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE runs (
    id text NOT NULL,
    principal text NOT NULL,
    name text NOT NULL,
    named boolean NOT NULL,
    lane text,
    group_name text,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    turns bigint NOT NULL,
    calls bigint NOT NULL,
    writes bigint NOT NULL,
    traffic bigint NOT NULL,
    reports bigint NOT NULL,
    reported_tokens bigint NOT NULL,
    unpriced bigint NOT NULL,
    cost text NOT NULL,
    raised text,
    plan text,
    gated boolean NOT NULL,
    fenced boolean NOT NULL,
    shadow boolean NOT NULL
);
CREATE TABLE settings (
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE showings (
    operation text NOT NULL,
    round integer NOT NULL,
    reader text NOT NULL,
    at bigint NOT NULL
);
CREATE TABLE signing_keys (
    id text NOT NULL,
    public bytea NOT NULL,
    created_at bigint NOT NULL,
    sealed_by text,
    private bytea
);
CREATE TABLE spans (
    principal text NOT NULL,
    trace text NOT NULL,
    id text NOT NULL,
    ancestors text NOT NULL,
    kind text NOT NULL,
    started bigint NOT NULL,
    ended bigint NOT NULL,
    named text,
    conversation text,
    provider text,
    model text,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_creation_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    run text,
    waiting boolean NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE stops (
    scope text NOT NULL,
    cause text NOT NULL,
    at bigint NOT NULL,
    actor text,
    note text
);
CREATE TABLE undos (
    operation text NOT NULL,
    run text NOT NULL,
    "position" bigint NOT NULL,
    kind text NOT NULL,
    status text NOT NULL,
    ordered_by text NOT NULL,
    ordered_at bigint NOT NULL,
    deadline bigint NOT NULL,
    alarm_at bigint,
    detail text,
    closed_by text
);
CREATE TABLE upstreams (
    source text NOT NULL,
    name text NOT NULL,
    address text,
    credentials text NOT NULL,
    "position" integer NOT NULL,
    retention bigint NOT NULL,
    server text NOT NULL,
    seen_at bigint NOT NULL,
    former text NOT NULL
);
CREATE TABLE usages (
    run text NOT NULL,
    id text NOT NULL,
    at bigint NOT NULL,
    model text,
    provider text,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_creation_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    cost text,
    saved text
);
CREATE TABLE waiters (
    operation text NOT NULL,
    id text NOT NULL,
    replica text NOT NULL,
    session bytea NOT NULL,
    request text NOT NULL,
    format integer NOT NULL
);
ALTER TABLE ONLY calls ALTER COLUMN id SET DEFAULT nextval('calls_id_seq'::regclass);
ALTER TABLE ONLY events ALTER COLUMN id SET DEFAULT nextval('events_id_seq'::regclass);
ALTER TABLE ONLY looks ALTER COLUMN id SET DEFAULT nextval('looks_id_seq'::regclass);
ALTER TABLE ONLY run_events ALTER COLUMN id SET DEFAULT nextval('run_events_id_seq'::regclass);
INSERT INTO alembic_version VALUES ('0003');
INSERT INTO approvals VALUES ('op_01MBBCJW293TQTZX3NKQPTPT3N', 1, 'waiting', 1798899855433, 1798903455433, 'c52bfabb64d859d61187bce3b2206fedf276c68740f79f76f3a550dc3583c4e0', '\x4c09a65676acac9f5e9fcdfcece95c2c4cb440b814cee2ad574cb5e455c59674', '{"expires":3600000,"then":"wait","by":[],"min_review":5000}', NULL, NULL, NULL, NULL, NULL, NULL, '\x7b227072696e636970616c223a22616e6f6e796d6f7573222c2272756e223a2272222c22757073747265616d223a2273686f70222c22746f6f6c223a2277697265222c22617267756d656e7473223a7b22746f223a22616e6e227d2c227374617465223a6e756c6c2c22706c616e6e65645f6368616e6765223a6e756c6c2c22676f616c223a6e756c6c2c22726561736f6e223a6e756c6c2c2272756c65223a7b226f726967696e223a222f746d702f746d70653876666c7564622f676174657761792d302e79616d6c3a3139222c22646967657374223a2261326334666434303033646433343635222c2274696572223a6e756c6c2c22776879223a226974732072756c652061736b7320666f7220617070726f76616c227d2c2272657665727369626c65223a66616c73652c22756e646f223a2254686520706f6c696379206e616d6573206e6f2077617920746f20756e646f2069742e222c226f776e657273223a7b7d7d');
INSERT INTO approvals VALUES ('op_01MBBCJW5942FR5R4CM1H377WD', 1, 'approved', 1798899855529, 1798903455650, '2f74c136e816784d9d8ce3e48906ce77152cf1782c97f554cc30ee614146bb9e', '\x56e1168dac1c7b386a35663b082e44a2ec25b4e20a78bacc61b9006cabfa406a', '{"expires":3600000,"then":"wait","by":[],"min_review":5000}', 'operator', 1798899855650, 1798899855586, NULL, true, NULL, '\x7b227072696e636970616c223a22616e6f6e796d6f7573222c2272756e223a2272222c22757073747265616d223a2273686f70222c22746f6f6c223a2277697265222c22617267756d656e7473223a7b22746f223a22626f62227d2c227374617465223a6e756c6c2c22706c616e6e65645f6368616e6765223a6e756c6c2c22676f616c223a6e756c6c2c22726561736f6e223a6e756c6c2c2272756c65223a7b226f726967696e223a222f746d702f746d70653876666c7564622f676174657761792d302e79616d6c3a3139222c22646967657374223a2261326334666434303033646433343635222c2274696572223a6e756c6c2c22776879223a226974732072756c652061736b7320666f7220617070726f76616c227d2c2272657665727369626c65223a66616c73652c22756e646f223a2254686520706f6c696379206e616d6573206e6f2077617920746f20756e646f2069742e222c226f776e657273223a7b7d7d');
INSERT INTO approvals VALUES ('op_01MBBCJWCS5Y6GERDVF908H9JV', 1, 'waiting', 1798899855769, 1798903455769, '24b14c0d289b42ab96f0fe8d93827d18c688dc916872c1e3d7c7c57ba939acfe', '\x844f6cbf1ee7a6fa6871be58fc952da6b06338c04173dd40473be256dfd2de6d', '{"expires":3600000,"then":"wait","by":[],"min_review":5000}', NULL, NULL, NULL, NULL, NULL, NULL, '\x7b227072696e636970616c223a22616e6f6e796d6f7573222c2272756e223a2272222c22757073747265616d223a2273686f70222c22746f6f6c223a22726566756e64222c22617267756d656e7473223a7b226964223a317d2c227374617465223a7b22737461747573223a2270616964222c22746f74616c223a31307d2c22706c616e6e65645f6368616e6765223a6e756c6c2c22676f616c223a6e756c6c2c22726561736f6e223a6e756c6c2c2272756c65223a7b226f726967696e223a222f746d702f746d70653876666c7564622f676174657761792d302e79616d6c3a3232222c22646967657374223a2235346436666265373538356430363538222c2274696572223a6e756c6c2c22776879223a226974732072756c652061736b7320666f7220617070726f76616c227d2c2272657665727369626c65223a66616c73652c22756e646f223a2254686520706f6c696379206e616d6573206e6f2077617920746f20756e646f2069742e222c226f776e657273223a7b7d7d');
INSERT INTO approvals VALUES ('op_01MBBCJWFY7F2AHVV10MXHA0W1', 1, 'approved', 1798899855870, 1798903455972, '5e3b293745697fe2d87a2d61a0e88a769c51576299a2a871bce930980cca2aff', '\x29670acdf8528bdf7be5c29df1404bd0c864a5d1985e4e792ef0fd64bd0d6c84', '{"expires":3600000,"then":"wait","by":[],"min_review":5000}', 'operator', 1798899855972, 1798899855915, NULL, true, NULL, '\x7b227072696e636970616c223a22616e6f6e796d6f7573222c2272756e223a2272222c22757073747265616d223a2273686f70222c22746f6f6c223a22726566756e64222c22617267756d656e7473223a7b226964223a327d2c227374617465223a7b22737461747573223a2270616964222c22746f74616c223a31307d2c22706c616e6e65645f6368616e6765223a6e756c6c2c22676f616c223a6e756c6c2c22726561736f6e223a6e756c6c2c2272756c65223a7b226f726967696e223a222f746d702f746d70653876666c7564622f676174657761792d302e79616d6c3a3232222c22646967657374223a2235346436666265373538356430363538222c2274696572223a6e756c6c2c22776879223a226974732072756c652061736b7320666f7220617070726f76616c227d2c2272657665727369626c65223a66616c73652c22756e646f223a2254686520706f6c696379206e616d6573206e6f2077617920746f20756e646f2069742e222c226f776e657273223a7b7d7d');
INSERT INTO calls VALUES (1, 'run_01MBBCJVD118N1YKR3WY10NXCY', 1798899855129, 'shop', 'book', '\xbd153adcf3664d53d2ee9a193971ffde', '\x438591ef9a7c0a09bc83996d6bc4524c', 'effect', 'executed', NULL, NULL, false, 'once', 'gateway-0.yaml:12', 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 'book', '3f8065c0f47a01f834078d27bef60483', NULL, NULL, NULL);
INSERT INTO calls VALUES (2, 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 1798899855295, 'shop', 'charge', '\xb597d94884ad43962e37b3484aafc686', '\x66ebfe027be76e83ab97e74ebff22f10', 'effect', 'executed', NULL, NULL, false, 'once', NULL, 'op_01MBBCJVSNFPV6T3S8443HSZ9S', NULL, '08eff80b39057c1a3d6566722202c3d9', NULL, NULL, NULL);
INSERT INTO calls VALUES (3, 'run_01MBBCJVYTCPVTY8V0QA0827SY', 1798899855418, 'shop', 'charge', '\x7f0746bd9cd343bdec7970a0ce8270a0', '\xdbfadea5c0cefdc6a82c34d17d9b6abb', 'effect', 'executed', NULL, NULL, false, 'once', NULL, 'op_01MBBCJVYPWW3KFATGKGSNVDJ6', NULL, '8f11591ad71e1b74b6ec4cde8438494d', NULL, NULL, NULL);
INSERT INTO calls VALUES (4, 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 1798899855518, 'shop', 'wire', '\x6673368d2196c6d8cdede3273510256e', NULL, NULL, 'refused', 'approval_required', 'approval_required', true, 'once', 'gateway-0.yaml:19', 'op_01MBBCJW293TQTZX3NKQPTPT3N', NULL, 'ca3d69f80bff2700638c00415208524f', NULL, NULL, NULL);
INSERT INTO calls VALUES (5, 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 1798899855568, 'shop', 'wire', '\x20d258d825581f82c59894f28106d077', NULL, NULL, 'refused', 'approval_required', 'approval_required', true, 'once', 'gateway-0.yaml:19', 'op_01MBBCJW5942FR5R4CM1H377WD', NULL, 'faf791eb245036367f2f1854983adc70', NULL, NULL, NULL);
INSERT INTO calls VALUES (6, 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 1798899855823, 'shop', 'refund', '\xd3878489723de4f5bf5ccb22b26fd352', NULL, NULL, 'refused', 'approval_required', 'approval_required', true, 'once', 'gateway-0.yaml:22', 'op_01MBBCJWCS5Y6GERDVF908H9JV', NULL, '4804e65a6d1d3200e71c0f730031f757', NULL, NULL, NULL);
INSERT INTO calls VALUES (7, 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 1798899855894, 'shop', 'refund', '\x1910ea80283a2f4b4c47a3a78b70ec84', NULL, NULL, 'refused', 'approval_required', 'approval_required', true, 'once', 'gateway-0.yaml:22', 'op_01MBBCJWFY7F2AHVV10MXHA0W1', NULL, 'cb05e6247ecaaf62ac6f790fefbf63d0', NULL, NULL, NULL);
INSERT INTO calls VALUES (8, 'run_01MBBCJWNMQXE2C37MAG3F2KXA', 1798899856135, 'shop', 'ship', '\x49c1578a940903cbd060ed55805e98ca', '\x5ce782c8d737655c13ee23904b026f80', 'refusal', 'refused', 'outcome_unknown', 'reply_lost', true, 'once', NULL, 'op_01MBBCJWNKNM9R5TPP4D69STGJ', NULL, '544db55300533ce6aa26d58da18fa835', NULL, NULL, NULL);
INSERT INTO calls VALUES (9, 'run_01MBBCJWNMQXE2C37MAG3F2KXA', 1798899856225, 'shop', 'ship', '\x97065a96d1eb0218eaaeb3370c98538a', '\x5ce782c8d737655c13ee23904b026f80', 'refusal', 'refused', 'outcome_unknown', 'reply_lost', true, 'once', NULL, 'op_01MBBCJWRD1C4R02HQDHZ1E0HE', NULL, 'd65082748978cd0ef2ebe9871f81af44', NULL, NULL, NULL);
INSERT INTO calls VALUES (10, 'run_01MBBCJWVHDV0QFGRXXM2V5XA6', 1798899856228, 'shop', 'send', '\xfa7b813ab24a97c014d81c67b638786f', NULL, NULL, 'executed', NULL, NULL, false, 'once', NULL, 'op_01MBBCJWVG8CQKPB2A8HVCY9QM', NULL, 'a605e54cc91e917fa66870f386c65e60', NULL, NULL, NULL);
INSERT INTO calls VALUES (11, 'run_01MBBCJX131AATR59ZVJJ5H5W0', 1798899856407, 'shop', 'print', '\x19aaec8f6fcf6476a67d75fea6c36e1e', NULL, NULL, 'executed', NULL, NULL, false, 'repeatable', 'gateway-0.yaml:20', 'op_01MBBCJX1169H5NV4MH2G8180Y', NULL, 'c78f22ce1c4a249e4ceb6dd8ead8edf2', NULL, NULL, NULL);
INSERT INTO calls VALUES (12, 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 1798899856798, 'shop', 'book', '\xbd153adcf3664d53d2ee9a193971ffde', '\x9efdfaf33435545cc0f84d677f93bc23', 'effect', 'executed', NULL, NULL, false, 'once', 'gateway-0.yaml:12', 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'book', '9502ed66706bf40ec8ca48547e68ea0b', NULL, NULL, NULL);
INSERT INTO calls VALUES (13, 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 1798899856934, 'shop', 'notify', '\x3393f37d98d0962e274357a8d852aaeb', '\x6af804df0cc0f0b6105f4a62a6d0ea5f', 'effect', 'executed', NULL, NULL, false, 'once', 'gateway-0.yaml:15', 'op_01MBBCJXD6VB58GJBVD833VDBA', 'notify', '431c587c386413fb2277ed188c4f2888', NULL, NULL, NULL);
INSERT INTO events VALUES (1, 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 1798899854853, 'sent', 'sent', 'anonymous', 'run_01MBBCJVD118N1YKR3WY10NXCY', NULL);
INSERT INTO events VALUES (2, 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 1798899855024, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (3, 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 1798899855094, 'confirmed', 'succeeded', 'probe', NULL, NULL);
INSERT INTO events VALUES (4, 'op_01MBBCJVSNFPV6T3S8443HSZ9S', 1798899855157, 'sent', 'sent', 'anonymous', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', NULL);
INSERT INTO events VALUES (5, 'op_01MBBCJVSNFPV6T3S8443HSZ9S', 1798899855282, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (6, 'op_01MBBCJVYPWW3KFATGKGSNVDJ6', 1798899855318, 'sent', 'sent', 'anonymous', 'run_01MBBCJVYTCPVTY8V0QA0827SY', NULL);
INSERT INTO events VALUES (7, 'op_01MBBCJVYPWW3KFATGKGSNVDJ6', 1798899855412, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (8, 'op_01MBBCJW293TQTZX3NKQPTPT3N', 1798899855433, 'held', 'held', 'anonymous', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'it needs approval, because its rule asks for approval');
INSERT INTO events VALUES (9, 'op_01MBBCJW5942FR5R4CM1H377WD', 1798899855529, 'held', 'held', 'anonymous', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'it needs approval, because its rule asks for approval');
INSERT INTO events VALUES (10, 'op_01MBBCJW5942FR5R4CM1H377WD', 1798899855586, 'shown', 'held', 'operator', NULL, 'digest 2f74c136e816784d9d8ce3e48906ce77152cf1782c97f554cc30ee614146bb9e');
INSERT INTO events VALUES (11, 'op_01MBBCJW5942FR5R4CM1H377WD', 1798899855650, 'approved', 'held', 'operator', NULL, NULL);
INSERT INTO events VALUES (12, 'op_01MBBCJWCS5Y6GERDVF908H9JV', 1798899855769, 'held', 'held', 'anonymous', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'it needs approval, because its rule asks for approval');
INSERT INTO events VALUES (13, 'op_01MBBCJWFY7F2AHVV10MXHA0W1', 1798899855870, 'held', 'held', 'anonymous', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'it needs approval, because its rule asks for approval');
INSERT INTO events VALUES (14, 'op_01MBBCJWFY7F2AHVV10MXHA0W1', 1798899855915, 'shown', 'held', 'operator', NULL, 'digest 5e3b293745697fe2d87a2d61a0e88a769c51576299a2a871bce930980cca2aff');
INSERT INTO events VALUES (15, 'op_01MBBCJWFY7F2AHVV10MXHA0W1', 1798899855972, 'approved', 'held', 'operator', NULL, NULL);
INSERT INTO events VALUES (16, 'op_01MBBCJWNKNM9R5TPP4D69STGJ', 1798899856051, 'sent', 'sent', 'anonymous', 'run_01MBBCJWNMQXE2C37MAG3F2KXA', NULL);
INSERT INTO events VALUES (17, 'op_01MBBCJWNKNM9R5TPP4D69STGJ', 1798899856110, 'unknown', 'unknown', NULL, NULL, 'the connection broke before the server answered');
INSERT INTO events VALUES (18, 'op_01MBBCJWRD1C4R02HQDHZ1E0HE', 1798899856141, 'sent', 'sent', 'anonymous', 'run_01MBBCJWNMQXE2C37MAG3F2KXA', NULL);
INSERT INTO events VALUES (19, 'op_01MBBCJWRD1C4R02HQDHZ1E0HE', 1798899856211, 'unknown', 'unknown', NULL, NULL, 'the connection broke before the server answered');
INSERT INTO events VALUES (20, 'op_01MBBCJWVG8CQKPB2A8HVCY9QM', 1798899856240, 'sent', 'sent', 'anonymous', 'run_01MBBCJWVHDV0QFGRXXM2V5XA6', NULL);
INSERT INTO events VALUES (21, 'op_01MBBCJWVG8CQKPB2A8HVCY9QM', 1798899856330, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (22, 'op_01MBBCJX1169H5NV4MH2G8180Y', 1798899856417, 'sent', 'sent', 'anonymous', 'run_01MBBCJX131AATR59ZVJJ5H5W0', NULL);
INSERT INTO events VALUES (23, 'op_01MBBCJX1169H5NV4MH2G8180Y', 1798899856510, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (24, 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 1798899856721, 'sent', 'sent', 'anonymous', 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', NULL);
INSERT INTO events VALUES (25, 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 1798899856759, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (26, 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 1798899856785, 'confirmed', 'succeeded', 'probe', NULL, NULL);
INSERT INTO events VALUES (27, 'op_01MBBCJXD6VB58GJBVD833VDBA', 1798899856806, 'sent', 'sent', 'anonymous', 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', NULL);
INSERT INTO events VALUES (28, 'op_01MBBCJXD6VB58GJBVD833VDBA', 1798899856880, 'succeeded', 'succeeded', NULL, NULL, NULL);
INSERT INTO events VALUES (29, 'op_01MBBCJXD6VB58GJBVD833VDBA', 1798899856924, 'confirmed', 'succeeded', 'probe', NULL, NULL);
INSERT INTO holds VALUES ('\x7420ce5ae9ece2788476fb23928708faf6095cf951959e10095425dbbb342c1a', 'op_01MBBCJWNKNM9R5TPP4D69STGJ');
INSERT INTO holds VALUES ('\x72756e5f30314d4242434a574e4d515845324333374d41473346324b58412f73686f702f73686970', 'op_01MBBCJWNKNM9R5TPP4D69STGJ');
INSERT INTO holds VALUES ('\x1775e857f1412646b851fa4491a0b086239fa6f8aad878e6858d4d36c65e744f', 'op_01MBBCJWRD1C4R02HQDHZ1E0HE');
INSERT INTO holds VALUES ('\x72756e5f30314d4242434a574e4d515845324333374d41473346324b58412f73686f702f73686970', 'op_01MBBCJWRD1C4R02HQDHZ1E0HE');
INSERT INTO holds VALUES ('\x72756e5f30314d4242434a5756484456305146475258584d3256355841362f73686f702f73656e64', 'op_01MBBCJWVG8CQKPB2A8HVCY9QM');
INSERT INTO identities VALUES ('\xb764503e659f5d1c6b4d305757a081aa7cb3dacc714ed1874f32eee1ae8f09a1', 'op_01MBBCJVG56WZ4TZ6GYC074YVG', '\x19abb52c738122909e4f3e915477c0ac4b10d0e6aa5c6d16a1ca91130294926f', NULL, 1798899854853);
INSERT INTO identities VALUES ('\x73bd8da3263d1241ff4bbcc3b205735ada5cd33441bc5f858ba7717b34654b60', 'op_01MBBCJVSNFPV6T3S8443HSZ9S', '\x05662a251c15a3b062cdb2da4ab183c3a3aa158fcdc59fb1fbe5700068402406', NULL, 1798899855157);
INSERT INTO identities VALUES ('\x02fa8c1459b20613cff40d296c1ed9000aba61d86f1620868c343f110de100f6', 'op_01MBBCJVYPWW3KFATGKGSNVDJ6', '\xc58cfe71ca6d05a91b1365322be206211650db34c0d4bfd3514da67b99b47c13', 1800000, 1798899855318);
INSERT INTO identities VALUES ('\x51e1bac150f89098482e0399876f3e3cdfe64c590c92d66e41db6b67cb9ab220', 'op_01MBBCJW293TQTZX3NKQPTPT3N', '\xfb9c9589eae54e9ba7c61d6b8dd5429fc9b68ea6129a3fb13c8dba2fa2a53d52', 86400000, 1798899855433);
INSERT INTO identities VALUES ('\x9389c1259eb5e4ea9107ec8a135e9427642c1e18061ac8929c4133c9b4789927', 'op_01MBBCJW5942FR5R4CM1H377WD', '\xc199fabf102cd2146fc75c0d16b61990d0d69e8a495cafea6068d47074a9db73', 86400000, 1798899855529);
INSERT INTO identities VALUES ('\x941a83e0fb5a6b06528f5b86cca791e0af735cdfce5379a77c213bbda4e44742', 'op_01MBBCJWCS5Y6GERDVF908H9JV', '\xf2db36963b97db17c8f61b7865687d5c37afd1a94708e1870185816ed273d5d5', NULL, 1798899855769);
INSERT INTO identities VALUES ('\xcd5d85d6b5b84c2d3cac125d906b802b0f58ce86b0b76f24382b73d43b7a4b07', 'op_01MBBCJWCS5Y6GERDVF908H9JV', '\x6412504713128d40d1aa4c576f83e91151a6d1e809d3aaeafd61373c2533b1f5', NULL, 1798899855769);
INSERT INTO identities VALUES ('\xc5f31f74cc2979c327e42f8e82e768a90e3cff4fdbc5321b2e2e769c4092a4be', 'op_01MBBCJWFY7F2AHVV10MXHA0W1', '\x75a50d5a3422af3ddefe0349513b59ae10c2feaf1875030365127bbf98b7f767', NULL, 1798899855870);
INSERT INTO identities VALUES ('\xfeb3c65228dcf562494155cac3e32251c56731e0de0640ab2ab146c771a08315', 'op_01MBBCJWFY7F2AHVV10MXHA0W1', '\x615d1546b771463170ef97d1963f735c24db87028e05f79095942d0c003e871b', NULL, 1798899855870);
INSERT INTO identities VALUES ('\xb58a3427ccac199831bca05f0d4ab4edfefbb6d78976a4cedb52b3383d437fcf', 'op_01MBBCJWNKNM9R5TPP4D69STGJ', '\x7420ce5ae9ece2788476fb23928708faf6095cf951959e10095425dbbb342c1a', 86400000, 1798899856051);
INSERT INTO identities VALUES ('\xeb3ee0efe2f8e0af003701d8135440971b38b352f556cb9c6e84bfeb824f96fb', 'op_01MBBCJWRD1C4R02HQDHZ1E0HE', '\x1775e857f1412646b851fa4491a0b086239fa6f8aad878e6858d4d36c65e744f', NULL, 1798899856141);
INSERT INTO identities VALUES ('\x19bb9375cd99b2b76bed395dee5fb9f286a8b243e41511de52949a7ad8a824e7', 'op_01MBBCJWVG8CQKPB2A8HVCY9QM', '\x3996ec3d3371a49bc7c621192ee44d217b61c5c7266d20f0ca5b98cd59bfac89', 86400000, 1798899856240);
INSERT INTO identities VALUES ('\xfb98cc65eb355a0efbd064234bf79920163a2b1e575747c97208c1b107a66144', 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', '\x19abb52c738122909e4f3e915477c0ac4b10d0e6aa5c6d16a1ca91130294926f', NULL, 1798899856721);
INSERT INTO identities VALUES ('\xe0a9a3219d48d3e46e7d195e1c65265bcd046496417f44eedce8443710f6e37e', 'op_01MBBCJXD6VB58GJBVD833VDBA', '\xa2d30725adea152bdf37baa4fc2c521583ed06a8ff6b07620ccc7ef7b03cbc6b', NULL, 1798899856806);
INSERT INTO looks VALUES (1, 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 'verify', 'applied', NULL, '74ef22d0f468fffa', 1798899855094, 1798899855094, 1);
INSERT INTO looks VALUES (3, 'op_01MBBCJXD6VB58GJBVD833VDBA', 'verify', 'applied', NULL, 'f3d865c0b2774828', 1798899856924, 1798899857020, 2);
INSERT INTO looks VALUES (2, 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'verify', 'applied', NULL, '74ef22d0f468fffa', 1798899856785, 1798899857037, 2);
INSERT INTO memberships VALUES ('run_01MBBCJVD118N1YKR3WY10NXCY', 'op_01MBBCJVG56WZ4TZ6GYC074YVG', 'book', NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'op_01MBBCJVSNFPV6T3S8443HSZ9S', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVYTCPVTY8V0QA0827SY', 'op_01MBBCJVYPWW3KFATGKGSNVDJ6', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'op_01MBBCJW293TQTZX3NKQPTPT3N', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'op_01MBBCJW5942FR5R4CM1H377WD', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'op_01MBBCJWCS5Y6GERDVF908H9JV', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'op_01MBBCJWFY7F2AHVV10MXHA0W1', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJWNMQXE2C37MAG3F2KXA', 'op_01MBBCJWNKNM9R5TPP4D69STGJ', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJWNMQXE2C37MAG3F2KXA', 'op_01MBBCJWRD1C4R02HQDHZ1E0HE', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJWVHDV0QFGRXXM2V5XA6', 'op_01MBBCJWVG8CQKPB2A8HVCY9QM', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJX131AATR59ZVJJ5H5W0', 'op_01MBBCJX1169H5NV4MH2G8180Y', NULL, NULL);
INSERT INTO memberships VALUES ('run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 'op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'book', '\x19abb52c738122909e4f3e915477c0ac4b10d0e6aa5c6d16a1ca91130294926f');
INSERT INTO memberships VALUES ('run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 'op_01MBBCJXD6VB58GJBVD833VDBA', 'notify', '\xa2d30725adea152bdf37baa4fc2c521583ed06a8ff6b07620ccc7ef7b03cbc6b');
INSERT INTO operations VALUES ('op_01MBBCJVG56WZ4TZ6GYC074YVG', 'anonymous', 'shop', 'book', 'once', 'run_01MBBCJVD118N1YKR3WY10NXCY', NULL, 'book', '\x19abb52c738122909e4f3e915477c0ac4b10d0e6aa5c6d16a1ca91130294926f', '\xb764503e659f5d1c6b4d305757a081aa7cb3dacc714ed1874f32eee1ae8f09a1', '["once",[],null]', 'hold_tool', NULL, '3f8065c0f47a01f834078d27bef60483', '0146f7d421938dba', 1798899854853, '74ef22d0f468fffa', '{"system":"on-call"}', NULL, NULL, 1798899854853, 'succeeded', 1, 1798899855024, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.0', 1798899854853, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '14', NULL, NULL, true, false, 'confirmed', NULL, NULL, 0, true, false, true, false, 0, NULL, NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJVSNFPV6T3S8443HSZ9S', 'anonymous', 'shop', 'charge', 'once', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'charge 1', NULL, '\x05662a251c15a3b062cdb2da4ab183c3a3aa158fcdc59fb1fbe5700068402406', '\x73bd8da3263d1241ff4bbcc3b205735ada5cd33441bc5f858ba7717b34654b60', '["once",[],null]', 'hold_tool', NULL, '08eff80b39057c1a3d6566722202c3d9', '8f93974c289d9af5', 1798899855157, '7b540842a3c8b914', NULL, NULL, NULL, 1798899855157, 'succeeded', 1, 1798899855282, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.1', 1798899855157, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '15', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, true, false, true, false, 0, NULL, NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJVYPWW3KFATGKGSNVDJ6', 'anonymous', 'shop', 'charge', 'once', 'run_01MBBCJVYTCPVTY8V0QA0827SY', NULL, NULL, '\xc58cfe71ca6d05a91b1365322be206211650db34c0d4bfd3514da67b99b47c13', '\x02fa8c1459b20613cff40d296c1ed9000aba61d86f1620868c343f110de100f6', '["once",[],null]', 'hold_tool', 1800000, '8f11591ad71e1b74b6ec4cde8438494d', '7d9b49139f7436b4', 1798899855318, '7b540842a3c8b914', NULL, NULL, NULL, 1798899855318, 'succeeded', 1, 1798899855412, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.2', 1798899855318, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '16', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, true, false, true, false, 0, NULL, NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJW293TQTZX3NKQPTPT3N', 'anonymous', 'shop', 'wire', 'once', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', NULL, NULL, '\xfb9c9589eae54e9ba7c61d6b8dd5429fc9b68ea6129a3fb13c8dba2fa2a53d52', '\x51e1bac150f89098482e0399876f3e3cdfe64c590c92d66e41db6b67cb9ab220', '["once",[],null]', 'hold_tool', 86400000, 'ca3d69f80bff2700638c00415208524f', 'e32fbed2ca09425d', 1798899855433, 'a2c4fd4003dd3465', NULL, NULL, NULL, 1798899855433, 'held', 0, 1798899855433, 'it needs approval, because its rule asks for approval', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.3', 1798899855433, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '17', NULL, NULL, false, false, 'unchecked', NULL, 1798903455433, 0, false, false, false, false, 1, '\xfb9c9589eae54e9ba7c61d6b8dd5429fc9b68ea6129a3fb13c8dba2fa2a53d52', NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJW5942FR5R4CM1H377WD', 'anonymous', 'shop', 'wire', 'once', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', NULL, NULL, '\xc199fabf102cd2146fc75c0d16b61990d0d69e8a495cafea6068d47074a9db73', '\x9389c1259eb5e4ea9107ec8a135e9427642c1e18061ac8929c4133c9b4789927', '["once",[],null]', 'hold_tool', 86400000, 'faf791eb245036367f2f1854983adc70', 'c7f7bd24e1f6b64a', 1798899855529, 'a2c4fd4003dd3465', NULL, NULL, NULL, 1798899855529, 'held', 0, 1798899855529, 'it needs approval, because its rule asks for approval', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.4', 1798899855529, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '18', NULL, NULL, false, false, 'unchecked', NULL, 1798903455650, 0, false, false, false, false, 1, '\xc199fabf102cd2146fc75c0d16b61990d0d69e8a495cafea6068d47074a9db73', NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJWCS5Y6GERDVF908H9JV', 'anonymous', 'shop', 'refund', 'once', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'refund 1', NULL, '\xf2db36963b97db17c8f61b7865687d5c37afd1a94708e1870185816ed273d5d5', '\x941a83e0fb5a6b06528f5b86cca791e0af735cdfce5379a77c213bbda4e44742', '["once",[],[null,[["id"]]]]', 'hold_tool', NULL, '4804e65a6d1d3200e71c0f730031f757', '58bff573df1663fd', 1798899855769, '54d6fbe7585d0658', NULL, NULL, NULL, 1798899855769, 'held', 0, 1798899855769, 'it needs approval, because its rule asks for approval', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.6', 1798899855769, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '19', NULL, NULL, true, false, 'unchecked', NULL, 1798903455769, 0, false, false, false, false, 1, '\xf2db36963b97db17c8f61b7865687d5c37afd1a94708e1870185816ed273d5d5', NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJWFY7F2AHVV10MXHA0W1', 'anonymous', 'shop', 'refund', 'once', 'run_01MBBCJVSS7V7EW02BCR6JMCSM', 'refund 2', NULL, '\x75a50d5a3422af3ddefe0349513b59ae10c2feaf1875030365127bbf98b7f767', '\xc5f31f74cc2979c327e42f8e82e768a90e3cff4fdbc5321b2e2e769c4092a4be', '["once",[],[null,[["id"]]]]', 'hold_tool', NULL, 'cb05e6247ecaaf62ac6f790fefbf63d0', 'b27ba518470ffd1f', 1798899855870, '54d6fbe7585d0658', NULL, NULL, NULL, 1798899855870, 'held', 0, 1798899855870, 'it needs approval, because its rule asks for approval', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.8', 1798899855870, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '20', NULL, NULL, true, false, 'unchecked', NULL, 1798903455972, 0, false, false, false, false, 1, '\x75a50d5a3422af3ddefe0349513b59ae10c2feaf1875030365127bbf98b7f767', NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJWNKNM9R5TPP4D69STGJ', 'anonymous', 'shop', 'ship', 'once', 'run_01MBBCJWNMQXE2C37MAG3F2KXA', NULL, NULL, '\x7420ce5ae9ece2788476fb23928708faf6095cf951959e10095425dbbb342c1a', '\xb58a3427ccac199831bca05f0d4ab4edfefbb6d78976a4cedb52b3383d437fcf', '["once",[],null]', 'hold_tool', 86400000, '544db55300533ce6aa26d58da18fa835', '9f0226624bb1a52f', 1798899856051, '7b540842a3c8b914', NULL, NULL, NULL, 1798899856051, 'unknown', 1, 1798899856110, 'the connection broke before the server answered', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.9', 1798899856051, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '21', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, false, false, true, false, 0, '\x7420ce5ae9ece2788476fb23928708faf6095cf951959e10095425dbbb342c1a', '\x72579c4728d52aebbd6f51857cde261c09c26809150d1c1d', 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJWRD1C4R02HQDHZ1E0HE', 'anonymous', 'shop', 'ship', 'once', 'run_01MBBCJWNMQXE2C37MAG3F2KXA', 'ship 2', NULL, '\x1775e857f1412646b851fa4491a0b086239fa6f8aad878e6858d4d36c65e744f', '\xeb3ee0efe2f8e0af003701d8135440971b38b352f556cb9c6e84bfeb824f96fb', '["once",[],null]', 'hold_tool', NULL, 'd65082748978cd0ef2ebe9871f81af44', '32e3117df6d02a5a', 1798899856141, '7b540842a3c8b914', NULL, NULL, NULL, 1798899856141, 'unknown', 1, 1798899856211, 'the connection broke before the server answered', 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.10', 1798899856141, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '22', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, false, false, true, false, 0, '\x1775e857f1412646b851fa4491a0b086239fa6f8aad878e6858d4d36c65e744f', '\x72579c4728d52aebbd6f51857cde261c09c26809150d1c1d', 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJWVG8CQKPB2A8HVCY9QM', 'anonymous', 'shop', 'send', 'once', 'run_01MBBCJWVHDV0QFGRXXM2V5XA6', NULL, NULL, '\x3996ec3d3371a49bc7c621192ee44d217b61c5c7266d20f0ca5b98cd59bfac89', '\x19bb9375cd99b2b76bed395dee5fb9f286a8b243e41511de52949a7ad8a824e7', '["once",[],null]', 'hold_tool', 86400000, 'a605e54cc91e917fa66870f386c65e60', '322ddda2dc12cb7d', 1798899856240, '7b540842a3c8b914', NULL, NULL, NULL, 1798899856240, 'succeeded', 1, 1798899856330, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.11', 1798899856240, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '23', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, true, false, false, false, 0, '\x3996ec3d3371a49bc7c621192ee44d217b61c5c7266d20f0ca5b98cd59bfac89', '\xa5e8f5431df1c55c762411b77cde261c09c26809150d1c1d', 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJX1169H5NV4MH2G8180Y', 'anonymous', 'shop', 'print', 'repeatable', 'run_01MBBCJX131AATR59ZVJJ5H5W0', NULL, NULL, '\xb1e39bc386c071c186f68eeee296744c02c2a15fb4723f917fe329a74c5554ba', '\x8a6f959d37d58f2c15c9a6d39b94300ae85566d2592a171d0eaf7221f74c5615', '["repeatable",[],null]', 'hold_tool', NULL, 'c78f22ce1c4a249e4ceb6dd8ead8edf2', '57ed031455220033', 1798899856417, '6b81aeb06dfe9a03', NULL, NULL, NULL, 1798899856417, 'succeeded', 1, 1798899856510, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.12', 1798899856417, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '24', NULL, NULL, false, false, 'unchecked', NULL, NULL, 0, true, false, false, false, 0, '\xb1e39bc386c071c186f68eeee296744c02c2a15fb4723f917fe329a74c5554ba', NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'anonymous', 'shop', 'book', 'once', 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', NULL, 'book', '\x19abb52c738122909e4f3e915477c0ac4b10d0e6aa5c6d16a1ca91130294926f', '\xfb98cc65eb355a0efbd064234bf79920163a2b1e575747c97208c1b107a66144', '["once",[],null]', 'hold_tool', NULL, '9502ed66706bf40ec8ca48547e68ea0b', '2b1ef81a1fe47d8f', 1798899856721, '74ef22d0f468fffa', '{"system":"on-call"}', NULL, NULL, 1798899856721, 'succeeded', 1, 1798899856759, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.13', 1798899856721, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '25', NULL, NULL, true, false, 'confirmed', NULL, NULL, 0, true, false, true, false, 0, NULL, NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO operations VALUES ('op_01MBBCJXD6VB58GJBVD833VDBA', 'anonymous', 'shop', 'notify', 'once', 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', NULL, 'notify', '\xa2d30725adea152bdf37baa4fc2c521583ed06a8ff6b07620ccc7ef7b03cbc6b', '\xe0a9a3219d48d3e46e7d195e1c65265bcd046496417f44eedce8443710f6e37e', '["once",[],null]', 'hold_tool', NULL, '431c587c386413fb2277ed188c4f2888', '2bc2abaaa7e67a00', 1798899856806, 'f3d865c0b2774828', '{"system":"on-call"}', NULL, NULL, 1798899856806, 'succeeded', 1, 1798899856880, NULL, 'replica_01MBBCJV251JXCFWWYY9BVTNC6', 'FWWYY9BVTNC6.14', 1798899856806, 'not_applied', '\xd17e925b41c04128a7923585cc2c2380a0beea3c4b04538d2a2a324c22462de1', '26', NULL, NULL, true, false, 'confirmed', NULL, NULL, 0, true, false, true, false, 0, NULL, NULL, 'shop', '{}', false, NULL, NULL, NULL, NULL, NULL, false);
INSERT INTO payloads VALUES ('op_01MBBCJVG56WZ4TZ6GYC074YVG', 'arguments', NULL, '\x7b22726f6f6d223a377d');
INSERT INTO payloads VALUES ('op_01MBBCJVG56WZ4TZ6GYC074YVG', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2031342c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652031227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20317d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJVG56WZ4TZ6GYC074YVG', 'remedy', NULL, '\x7b226b696e64223a2272657665727365222c2277697468696e223a38363430303030302c22757073747265616d223a2273686f70222c22746f6f6c223a2263616e63656c222c22617267756d656e7473223a7b226964223a317d2c227461736b223a6e756c6c7d');
INSERT INTO payloads VALUES ('op_01MBBCJVG56WZ4TZ6GYC074YVG', 'seen', NULL, '\x7b227374617465223a7b22626f6f6b6564223a747275657d7d');
INSERT INTO payloads VALUES ('op_01MBBCJVSNFPV6T3S8443HSZ9S', 'arguments', NULL, '\x7b22616d6f756e74223a312e357d');
INSERT INTO payloads VALUES ('op_01MBBCJVSNFPV6T3S8443HSZ9S', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2031352c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652032227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20327d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJVYPWW3KFATGKGSNVDJ6', 'arguments', NULL, '\x7b22616d6f756e74223a327d');
INSERT INTO payloads VALUES ('op_01MBBCJVYPWW3KFATGKGSNVDJ6', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2031362c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652033227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20337d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJW293TQTZX3NKQPTPT3N', 'arguments', NULL, '\x7b22746f223a22616e6e227d');
INSERT INTO payloads VALUES ('op_01MBBCJW5942FR5R4CM1H377WD', 'arguments', NULL, '\x7b22746f223a22626f62227d');
INSERT INTO payloads VALUES ('op_01MBBCJWCS5Y6GERDVF908H9JV', 'arguments', NULL, '\x7b226964223a317d');
INSERT INTO payloads VALUES ('op_01MBBCJWFY7F2AHVV10MXHA0W1', 'arguments', NULL, '\x7b226964223a327d');
INSERT INTO payloads VALUES ('op_01MBBCJWNKNM9R5TPP4D69STGJ', 'arguments', NULL, '\x7b226f72646572223a317d');
INSERT INTO payloads VALUES ('op_01MBBCJWRD1C4R02HQDHZ1E0HE', 'arguments', NULL, '\x7b226f72646572223a327d');
INSERT INTO payloads VALUES ('op_01MBBCJWVG8CQKPB2A8HVCY9QM', 'arguments', NULL, '\x7b22746f223a22616e6e227d');
INSERT INTO payloads VALUES ('op_01MBBCJWVG8CQKPB2A8HVCY9QM', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2032332c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652036227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20367d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJX1169H5NV4MH2G8180Y', 'arguments', NULL, '\x7b2270616765223a317d');
INSERT INTO payloads VALUES ('op_01MBBCJX1169H5NV4MH2G8180Y', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2032342c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652037227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20377d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'arguments', NULL, '\x7b22726f6f6d223a377d');
INSERT INTO payloads VALUES ('op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2032352c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652038227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20387d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'remedy', NULL, '\x7b226b696e64223a2272657665727365222c2277697468696e223a38363430303030302c22757073747265616d223a2273686f70222c22746f6f6c223a2263616e63656c222c22617267756d656e7473223a7b226964223a387d2c227461736b223a6e756c6c7d');
INSERT INTO payloads VALUES ('op_01MBBCJXD6VB58GJBVD833VDBA', 'arguments', NULL, '\x7b22746f223a22616e6e222c22626f6f6b696e67223a317d');
INSERT INTO payloads VALUES ('op_01MBBCJXD6VB58GJBVD833VDBA', 'result', NULL, '\x7b226a736f6e727063223a2022322e30222c20226964223a2032362c2022726573756c74223a207b22636f6e74656e74223a205b7b2274797065223a202274657874222c202274657874223a2022646f6e652039227d5d2c202273747275637475726564436f6e74656e74223a207b226964223a20397d7d7d');
INSERT INTO payloads VALUES ('op_01MBBCJXD6VB58GJBVD833VDBA', 'remedy', NULL, '\x7b226b696e64223a226e6f74696365222c2277697468696e223a333630303030302c22757073747265616d223a2273686f70222c22746f6f6c223a22636f7272656374222c22617267756d656e7473223a7b22746f223a22616e6e227d2c227461736b223a6e756c6c7d');
INSERT INTO payloads VALUES ('op_01MBBCJXD6VB58GJBVD833VDBA', 'seen', NULL, '\x7b227374617465223a7b2273656e74223a317d7d');
INSERT INTO payloads VALUES ('op_01MBBCJXAHN1XFE9H0AG2NCQVN', 'seen', NULL, '\x7b227374617465223a7b22626f6f6b6564223a747275657d7d');
INSERT INTO plans VALUES ('run_01MBBCJVD118N1YKR3WY10NXCY', true, NULL, '\x7b22676f616c223a224120726f6f6d20666f7220416e6e222c226f776e657273223a7b2273797374656d223a226f6e2d63616c6c227d2c227374657073223a5b7b226964223a22626f6f6b222c22746f6f6c223a22626f6f6b222c22757073747265616d223a2273686f70222c2261726773223a7b22726f6f6d223a377d7d2c7b226964223a226e6f74696679222c22746f6f6c223a226e6f74696679222c22757073747265616d223a2273686f70222c226166746572223a5b22626f6f6b225d7d5d2c22737472696374223a747275652c22656e64223a5b7b22746f6f6c223a226765745f626f6f6b696e67222c22757073747265616d223a2273686f70222c2261726773223a7b22726f6f6d223a377d2c2272657175697265223a2273746174652e626f6f6b6564227d5d7d', NULL, 1798899854725, NULL);
INSERT INTO plans VALUES ('run_01MBBCJX7HHGEY0YAP9AQEAGZ3', true, NULL, '\x7b22676f616c223a224120726f6f6d20666f7220416e6e222c226f776e657273223a7b2273797374656d223a226f6e2d63616c6c227d2c227374657073223a5b7b226964223a22626f6f6b222c22746f6f6c223a22626f6f6b222c22757073747265616d223a2273686f70222c2261726773223a7b22726f6f6d223a377d7d2c7b226964223a226e6f74696679222c22746f6f6c223a226e6f74696679222c22757073747265616d223a2273686f70222c226166746572223a5b22626f6f6b225d7d5d2c22656e64223a5b7b22746f6f6c223a226765745f626f6f6b696e67222c22757073747265616d223a2273686f70222c2261726773223a7b22726f6f6d223a377d2c2272657175697265223a2273746174652e626f6f6b6564227d5d7d', '[{"tool":"get_booking","require":"state.booked","holds":true,"detail":"`state.booked` is true for what get_booking gives","checked_at":"2027-01-02T14:24:17.058Z","read_at":1798899857058}]', 1798899856621, NULL);
INSERT INTO run_events VALUES (1, 'run_01MBBCJVD118N1YKR3WY10NXCY', 1798899854725, 'planned', 'operator', '62f454dc040827c2', NULL);
INSERT INTO run_events VALUES (2, 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 1798899856621, 'planned', 'operator', '272fbd643ee7763b', NULL);
INSERT INTO run_events VALUES (3, 'run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 1798899857143, 'certified', 'operator', 'complete', NULL);
INSERT INTO run_events VALUES (4, NULL, 1798899857143, 'key_made', NULL, 'key_01MBBCJXQYY5BSXE1WJVZAE73K', NULL);
INSERT INTO runs VALUES ('run_01MBBCJVD118N1YKR3WY10NXCY', 'anonymous', 'planned', true, NULL, NULL, 1798899854725, 1798899855157, 1, 1, 1, 431, 0, 0, 0, '0', NULL, '62f454dc040827c270b2f36bc83b298dfa3622dd6f8f2a033d8b3c592f567c6d', false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJVYTCPVTY8V0QA0827SY', 'anonymous', 'unnamed_01MBBCJVYT0JKPSQYWPZ8NG8JT', false, '', NULL, 1798899855318, 1798899855433, 1, 1, 1, 424, 0, 0, 0, '0', NULL, NULL, false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJVSS7V7EW02BCR6JMCSM', 'anonymous', 'r', true, NULL, NULL, 1798899855157, 1798899855915, 5, 5, 1, 1020, 0, 0, 0, '0', NULL, NULL, false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJWNMQXE2C37MAG3F2KXA', 'anonymous', 'lost', true, NULL, NULL, 1798899856051, 1798899856240, 2, 2, 2, 310, 0, 0, 0, '0', NULL, NULL, false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJWVHDV0QFGRXXM2V5XA6', 'anonymous', 'impatient', true, NULL, NULL, 1798899856240, 1798899856282, 1, 1, 1, 148, 0, 0, 0, '0', NULL, NULL, false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJX131AATR59ZVJJ5H5W0', 'anonymous', 'impatient too', true, NULL, NULL, 1798899856417, 1798899856486, 1, 1, 1, 151, 0, 0, 0, '0', NULL, NULL, false, false, false);
INSERT INTO runs VALUES ('run_01MBBCJX7HHGEY0YAP9AQEAGZ3', 'anonymous', 'certified', true, NULL, NULL, 1798899856621, 1798899856942, 2, 2, 2, 890, 0, 0, 0, '0', NULL, '272fbd643ee7763bb739656ed2e005e76980e63aaa2ae12eaa7119a6e24b5fd2', false, true, false);
INSERT INTO settings VALUES ('ledger/timeline', '00000001');
INSERT INTO settings VALUES ('session_seal', 'ff7bcd4d3164edc37fc1482162fe47858ba17594c430bbceacb1baa580c44960');
INSERT INTO settings VALUES ('ledger/commits/replica_01MBBCJV251JXCFWWYY9BVTNC6', '55');
INSERT INTO showings VALUES ('op_01MBBCJW5942FR5R4CM1H377WD', 1, 'operator', 1798899855586);
INSERT INTO showings VALUES ('op_01MBBCJWFY7F2AHVV10MXHA0W1', 1, 'operator', 1798899855915);
INSERT INTO signing_keys VALUES ('key_01MBBCJXQYY5BSXE1WJVZAE73K', '\x1d9e2097945e537d15067d652dc6d4c14306aaba478fd121c653cfc9654e7536', 1798899857143, NULL, '\x575b6c9d621b8006deec47ac6463b4940dbe79d3e3797a86f1d7976b563680ae');
INSERT INTO upstreams VALUES ('', 'shop', 'c2a62824384ee40bc690644442f6000f', '', 0, 2592000000, 'shop', 1798899854451, '[]');
SELECT pg_catalog.setval('calls_id_seq', 13, true);
SELECT pg_catalog.setval('events_id_seq', 29, true);
SELECT pg_catalog.setval('looks_id_seq', 3, true);
SELECT pg_catalog.setval('run_events_id_seq', 4, true);
ALTER TABLE ONLY alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY approvals
    ADD CONSTRAINT approvals_pkey PRIMARY KEY (operation, round);
ALTER TABLE ONLY bookmarks
    ADD CONSTRAINT bookmarks_pkey PRIMARY KEY (source);
ALTER TABLE ONLY calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY (id);
ALTER TABLE ONLY charges
    ADD CONSTRAINT charges_pkey PRIMARY KEY (operation, scope);
ALTER TABLE ONLY compensations
    ADD CONSTRAINT compensations_pkey PRIMARY KEY (run);
ALTER TABLE ONLY events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY failure_classes
    ADD CONSTRAINT failure_classes_pkey PRIMARY KEY (run, failure);
ALTER TABLE ONLY heirs
    ADD CONSTRAINT heirs_pkey PRIMARY KEY (operation, digest, heir);
ALTER TABLE ONLY holds
    ADD CONSTRAINT holds_pkey PRIMARY KEY (scope, operation);
ALTER TABLE ONLY hours
    ADD CONSTRAINT hours_pkey PRIMARY KEY (start);
ALTER TABLE ONLY identities
    ADD CONSTRAINT identities_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY looks
    ADD CONSTRAINT looks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY mcp_sessions
    ADD CONSTRAINT mcp_sessions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY memberships
    ADD CONSTRAINT memberships_pkey PRIMARY KEY (run, operation);
ALTER TABLE ONLY meters
    ADD CONSTRAINT meters_pkey PRIMARY KEY (scope, expires_at, refund);
ALTER TABLE ONLY notices
    ADD CONSTRAINT notices_pkey PRIMARY KEY (id, endpoint);
ALTER TABLE ONLY observations
    ADD CONSTRAINT observations_pkey PRIMARY KEY (upstream, tool, would);
ALTER TABLE ONLY operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY payloads
    ADD CONSTRAINT payloads_pkey PRIMARY KEY (operation, kind);
ALTER TABLE ONLY plans
    ADD CONSTRAINT plans_pkey PRIMARY KEY (run);
ALTER TABLE ONLY principal_costs
    ADD CONSTRAINT principal_costs_pkey PRIMARY KEY (principal, model, share);
ALTER TABLE ONLY read_tasks
    ADD CONSTRAINT read_tasks_pkey PRIMARY KEY (task, principal);
ALTER TABLE ONLY replicas
    ADD CONSTRAINT replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY run_costs
    ADD CONSTRAINT run_costs_pkey PRIMARY KEY (run, model);
ALTER TABLE ONLY run_events
    ADD CONSTRAINT run_events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY run_marks
    ADD CONSTRAINT run_marks_pkey PRIMARY KEY (run, mark);
ALTER TABLE ONLY run_traces
    ADD CONSTRAINT run_traces_pkey PRIMARY KEY (trace, run);
ALTER TABLE ONLY runs
    ADD CONSTRAINT runs_by_lane UNIQUE (principal, lane);
ALTER TABLE ONLY runs
    ADD CONSTRAINT runs_by_name UNIQUE (name, principal);
ALTER TABLE ONLY runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY showings
    ADD CONSTRAINT showings_pkey PRIMARY KEY (operation, round, reader);
ALTER TABLE ONLY signing_keys
    ADD CONSTRAINT signing_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY spans
    ADD CONSTRAINT spans_pkey PRIMARY KEY (principal, trace, id);
ALTER TABLE ONLY stops
    ADD CONSTRAINT stops_pkey PRIMARY KEY (scope, cause);
ALTER TABLE ONLY undos
    ADD CONSTRAINT undos_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY upstreams
    ADD CONSTRAINT upstreams_pkey PRIMARY KEY (source, name);
ALTER TABLE ONLY usages
    ADD CONSTRAINT usages_pkey PRIMARY KEY (run, id);
ALTER TABLE ONLY waiters
    ADD CONSTRAINT waiters_pkey PRIMARY KEY (operation, id);
CREATE INDEX approvals_waiting ON approvals USING btree (operation) WHERE (status = 'waiting'::text);
CREATE INDEX calls_by_run ON calls USING btree (run, id);
CREATE INDEX events_by_operation ON events USING btree (operation);
CREATE INDEX holds_by_operation ON holds USING btree (operation);
CREATE INDEX identities_with_a_window ON identities USING btree (operation) WHERE ("window" IS NOT NULL);
CREATE INDEX looks_by_operation ON looks USING btree (operation, id);
CREATE INDEX mcp_sessions_by_time ON mcp_sessions USING btree (principal, changed_at);
CREATE INDEX memberships_by_operation ON memberships USING btree (operation);
CREATE INDEX memberships_by_step ON memberships USING btree (run, step) WHERE (step IS NOT NULL);
CREATE INDEX memberships_fenced ON memberships USING btree (run, fence) WHERE (fence IS NOT NULL);
CREATE INDEX meters_by_expiry ON meters USING btree (expires_at);
CREATE INDEX notices_due ON notices USING btree (endpoint, due_at);
CREATE INDEX operations_by_key ON operations USING btree (key, id) WHERE (key IS NOT NULL);
CREATE INDEX operations_by_open_shape ON operations USING btree (open_shape) WHERE (open_shape IS NOT NULL);
CREATE INDEX operations_by_principal ON operations USING btree (principal, id);
CREATE INDEX operations_by_state ON operations USING btree (state, id);
CREATE INDEX operations_by_step ON operations USING btree (step, id) WHERE (step IS NOT NULL);
CREATE INDEX operations_by_task ON operations USING btree (task) WHERE (task IS NOT NULL);
CREATE INDEX operations_by_tool ON operations USING btree (tool, id);
CREATE INDEX operations_by_tool_and_state ON operations USING btree (tool, state, id);
CREATE INDEX operations_by_undoes ON operations USING btree (undoes, id) WHERE (undoes IS NOT NULL);
CREATE INDEX operations_contradicted ON operations USING btree (id) WHERE ((checked = 'contradicted'::text) AND (accepted_by IS NULL));
CREATE INDEX operations_due ON operations USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX operations_gating ON operations USING btree (run) WHERE gate;
CREATE INDEX operations_open ON operations USING btree (open_content, id) WHERE (open_content IS NOT NULL);
CREATE INDEX operations_to_prune ON operations USING btree (created_at) WHERE (NOT pruned);
CREATE INDEX plans_to_prune ON plans USING btree (run) WHERE ((pruned IS NULL) OR (pruned <> 'all'::text));
CREATE INDEX read_tasks_by_age ON read_tasks USING btree (at);
CREATE INDEX run_events_by_run ON run_events USING btree (run, id);
CREATE INDEX run_events_exhausted ON run_events USING btree (at, run) WHERE (kind = 'exhausted'::text);
CREATE INDEX run_traces_by_expiry ON run_traces USING btree (expires_at);
CREATE INDEX runs_by_group ON runs USING btree (group_name, id) WHERE (group_name IS NOT NULL);
CREATE INDEX runs_by_principal ON runs USING btree (principal, id);
CREATE INDEX spans_by_expiry ON spans USING btree (expires_at);
CREATE INDEX spans_waiting ON spans USING btree (principal) WHERE waiting;
CREATE INDEX stops_by_cause ON stops USING btree (cause, at, scope);
CREATE INDEX undos_by_run ON undos USING btree (run, status, "position", operation);
CREATE INDEX undos_open ON undos USING btree (deadline, operation) WHERE (status <> 'done'::text);
CREATE INDEX undos_to_alarm ON undos USING btree (alarm_at) WHERE (alarm_at IS NOT NULL);
CREATE INDEX usages_unpriced ON usages USING btree (run, model, provider) WHERE (cost IS NULL);
ALTER TABLE ONLY approvals
    ADD CONSTRAINT approvals_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY calls
    ADD CONSTRAINT calls_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY charges
    ADD CONSTRAINT charges_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY compensations
    ADD CONSTRAINT compensations_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY events
    ADD CONSTRAINT events_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY failure_classes
    ADD CONSTRAINT failure_classes_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY heirs
    ADD CONSTRAINT heirs_heir_fkey FOREIGN KEY (heir) REFERENCES operations(id);
ALTER TABLE ONLY heirs
    ADD CONSTRAINT heirs_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY holds
    ADD CONSTRAINT holds_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY identities
    ADD CONSTRAINT identities_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY looks
    ADD CONSTRAINT looks_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY memberships
    ADD CONSTRAINT memberships_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY memberships
    ADD CONSTRAINT memberships_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY operations
    ADD CONSTRAINT operations_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY payloads
    ADD CONSTRAINT payloads_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY plans
    ADD CONSTRAINT plans_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY run_costs
    ADD CONSTRAINT run_costs_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY run_events
    ADD CONSTRAINT run_events_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY run_marks
    ADD CONSTRAINT run_marks_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY run_traces
    ADD CONSTRAINT run_traces_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY showings
    ADD CONSTRAINT showings_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY spans
    ADD CONSTRAINT spans_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY undos
    ADD CONSTRAINT undos_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
ALTER TABLE ONLY undos
    ADD CONSTRAINT undos_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY usages
    ADD CONSTRAINT usages_run_fkey FOREIGN KEY (run) REFERENCES runs(id);
ALTER TABLE ONLY waiters
    ADD CONSTRAINT waiters_operation_fkey FOREIGN KEY (operation) REFERENCES operations(id);
