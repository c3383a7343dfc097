# For @bytebase/dbhub with one database. Tested against 2.1.0, on SQLite.
tools:
  search_objects: read

  # It has no no_effect: a call can hold several statements, and those before a failing one may have been committed.
  execute_sql:
    effect: once
    on_repeat: confirm
    cases:
      - {when: "has(args.sql) && is_sql_read(args.sql)", effect: read}
