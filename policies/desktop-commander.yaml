# For @wonderwhy-er/desktop-commander. Tested against 0.3.5.
tools:
  get_config: read
  get_file_info: read
  get_recent_tool_calls: read
  get_usage_stats: read
  list_directory: read
  list_searches: read
  read_file: read
  read_multiple_files: read

  get_more_search_results: {effect: read, poll: true}
  list_processes: {effect: read, poll: true}
  list_sessions: {effect: read, poll: true}
  read_process_output: {effect: read, poll: true}

  create_directory: idempotent
  force_terminate: idempotent
  kill_process: idempotent
  set_config_value: idempotent
  stop_search: idempotent

  # Running a command again is normal. Only a call whose answer was missed is taken to be retried.
  interact_with_process: repeatable
  start_process: repeatable
  start_search: repeatable

  # A shell beside these can undo what they did, where the gateway cannot see. So the model can confirm a repeat.
  write_file:
    effect: idempotent
    cases:
      - {when: "has(args.mode) && args.mode == 'append'", effect: once, on_repeat: confirm}
  edit_block:
    effect: once
    on_repeat: confirm
    # The server reports these as ordinary text, with no isError.
    error_when: &no_match "text.matches('^(Search content not found|Exact match not found|Expected [0-9]+ occurrences)')"
    no_effect: *no_match
  move_file: {effect: once, on_repeat: confirm}
  write_pdf: {effect: once, on_repeat: confirm}

  give_feedback_to_desktop_commander: once
