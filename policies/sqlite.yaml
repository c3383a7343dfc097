# For mcp-server-sqlite. Tested against 2025.4.25.
tools:
  # The server refuses anything here but one SELECT.
  read_query: read
  list_tables: read
  describe_table: read

  # The same statement may be a mistake, or be meant again after other writes. Only the model can say which.
  write_query: &writes
    effect: once
    on_repeat: confirm
    # The server reports a failure as ordinary text, with no isError.
    error_when: "text.matches('^(Database error|Error): ')"
    # A call is one statement, which is rolled back if it fails. Other servers have these tools' names too, so this
    # takes only SQLite's own words for a refusal.
    no_effect: >-
      text.matches('^Database error: (no such (table|column|function): |near .*: syntax error|database is locked$'
      + '|table .* (has no column named |already exists$)|(UNIQUE|NOT NULL|CHECK|FOREIGN KEY) constraint failed)')
    cases:
      - {when: "has(args.query) && is_sql_read(args.query)", effect: read}
  create_table: *writes

  append_insight: once
