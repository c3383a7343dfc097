# For @playwright/mcp, with the tools that --caps adds. Tested against 0.0.86.
tools:
  browser_wait_for: {effect: read, poll: true}
  browser_get_config: read
  browser_generate_locator: read
  browser_route_list: read
  browser_cookie_list: read
  browser_cookie_get: read
  browser_localstorage_list: read
  browser_localstorage_get: read
  browser_sessionstorage_list: read
  browser_sessionstorage_get: read
  browser_verify_element_visible: read
  browser_verify_text_visible: read
  browser_verify_list_visible: read
  browser_verify_value: read

  # These only look, unless they are told to save what they see.
  browser_snapshot: &looks
    effect: read
    cases:
      - {when: "has(args.filename)", effect: idempotent}
  browser_find: *looks
  browser_take_screenshot: *looks
  browser_console_messages: *looks
  browser_network_requests: *looks
  browser_network_request: *looks

  # Each MCP session has its own browser, so a retry of these must be sent and not replayed.
  browser_navigate: idempotent
  browser_close: idempotent
  browser_resize: idempotent
  browser_hover: idempotent
  browser_mouse_move_xy: idempotent
  browser_emulate_media: idempotent
  browser_network_state_set: idempotent
  browser_route: idempotent
  browser_unroute: idempotent
  browser_pdf_save: idempotent
  browser_storage_state: idempotent
  browser_set_storage_state: idempotent
  browser_cookie_set: idempotent
  browser_cookie_delete: idempotent
  browser_cookie_clear: idempotent
  browser_localstorage_set: idempotent
  browser_localstorage_delete: idempotent
  browser_localstorage_clear: idempotent
  browser_sessionstorage_set: idempotent
  browser_sessionstorage_delete: idempotent
  browser_sessionstorage_clear: idempotent
  browser_highlight: idempotent
  browser_hide_highlight: idempotent

  # Clicking twice is normal. Only a call whose answer was missed is taken to be retried.
  browser_click: repeatable
  browser_type: repeatable
  browser_press_key: repeatable
  browser_fill_form: repeatable
  browser_select_option: repeatable
  browser_drag: repeatable
  browser_drop: repeatable
  browser_file_upload: repeatable
  browser_handle_dialog: repeatable
  browser_navigate_back: repeatable
  browser_evaluate: repeatable
  browser_run_code_unsafe: repeatable
  browser_mouse_click_xy: repeatable
  browser_mouse_drag_xy: repeatable
  browser_mouse_down: repeatable
  browser_mouse_up: repeatable
  browser_mouse_wheel: {effect: repeatable, poll: true}
  browser_resume: repeatable
  browser_annotate: repeatable
  browser_start_recording: repeatable
  browser_stop_recording: repeatable
  browser_start_tracing: repeatable
  browser_stop_tracing: repeatable
  browser_start_video: repeatable
  browser_stop_video: repeatable
  browser_video_chapter: repeatable
  browser_video_show_actions: repeatable
  browser_video_hide_actions: repeatable

  browser_tabs:
    effect: repeatable
    cases:
      - {when: "has(args.action) && args.action == 'list'", effect: read}
      - {when: "has(args.action) && args.action == 'select'", effect: idempotent}
