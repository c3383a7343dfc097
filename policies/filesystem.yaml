# For @modelcontextprotocol/server-filesystem. Tested against 2026.8.31.
tools:
  read_file: read
  read_text_file: read
  read_media_file: read
  read_multiple_files: read
  list_directory: read
  list_directory_with_sizes: read
  directory_tree: read
  search_files: read
  get_file_info: read
  list_allowed_directories: read

  # Without a no_effect, a failed write would be contradicted as soon as a second try had worked.
  write_file:
    effect: idempotent
    no_effect: "text.matches('^(Access denied|Parent directory does not exist|E[A-Z]+:)')"
    verify: {tool: read_text_file, args: {path: args.path}, applied: "state.content == args.content"}

  create_directory:
    effect: idempotent
    no_effect: "text.matches('^(Access denied|Parent directory does not exist|E[A-Z]+:)')"
    verify: {tool: get_file_info, args: {path: args.path}, applied: "state.content.contains('isDirectory: true')"}

  # An edit whose new text contains its old text would apply again and again.
  edit_file:
    effect: once
    # An identical edit may also be meant for the next place that matches, which no probe can tell from a repeat.
    window: 10m
    no_effect: "text.matches('^(Could not find exact match|Access denied|Parent directory does not exist|E[A-Z]+:)')"
    # This tool answers for a file that it cannot read too, so the edit still gets the server's own error.
    before: {tool: read_multiple_files, args: {paths: "[args.path]"}}
    verify:
      tool: read_multiple_files
      args: {paths: "[args.path]"}
      # The server indents a loose match anew and changes line endings, so there its diff stands in for the new text.
      applied: |-
        [before, state].all(file, file.content.startsWith(args.path + ':\n')) && state != before && (
          // Each new text is there, and either it was not there before or the old text has gone.
          args.edits.all(edit, state.content.contains(edit.newText) && (!before.content.contains(edit.newText)
            || before.content.contains(edit.oldText) && !state.content.contains(edit.oldText)))
          // Or the server has reported a change, and the file fits it.
          || text.contains('\n@@ ') && args.edits.exists(edit,
            !before.content.contains(edit.oldText) || (before.content + edit.newText).contains('\r')
            || state.content.contains(edit.newText) && (size(args.edits) > 1
              || size(state.content) - size(before.content) == size(edit.newText) - size(edit.oldText))))
      # Only an edit that was seen can be seen to go. One whose reply was lost may still be on its way.
      absent: |-
        operation.check == 'confirmed' && [before, state].all(file, file.content.startsWith(args.path + ':\n'))
        && (state == before
          // Or the file has changed in other ways, and each old text is back.
          || args.edits.all(edit, [before, state].all(file, file.content.contains(edit.oldText))
            && !(before.content + edit.newText).contains('\r')
            && (edit.newText.contains(edit.oldText)
              // What was added is not there, and the file has not grown as if it had only been reformatted.
              ? !state.content.contains(edit.newText)
                && 2 * (size(state.content) - size(before.content)) < size(edit.newText) - size(edit.oldText)
              // The new text is not there, or it tells nothing and the old text was there only once.
              : !state.content.contains(edit.newText)
                || size(args.edits) == 1 && before.content.contains(edit.newText) && !edit.oldText.contains(r'\E')
                && !before.content.matches(r'(?s)\Q' + edit.oldText + r'\E.*\Q' + edit.oldText + r'\E')
                // Taking away one of several spaces or blank lines leaves the same old text.
                && !(edit.oldText.matches(r'^\s\s|\s\s$') && edit.oldText.contains(edit.newText))
                && size(state.content) - size(before.content) != size(edit.newText) - size(edit.oldText))))
      absent_after: 1ms
    # Only the same spelling of a path is known to be the same file. The probe sees what other calls have undone.
    released_by:
      # The old text alone proves nothing: it may be a second match. Nor does the lack of a new text of several
      # lines, which may be there with other indents or line endings.
      write_file: >-
        args.path == earlier.args.path && earlier.args.edits.all(edit, args.content.contains(edit.oldText)
        && !args.content.contains(edit.newText) && !edit.newText.contains('\n'))
      # The exact reverse, with no further part that could make the edit again.
      edit_file: >-
        args.path == earlier.args.path && size(args.edits) == size(earlier.args.edits)
        && earlier.args.edits.all(first, first.oldText != first.newText
        && args.edits.exists(later, later.oldText == first.newText && later.newText == first.oldText))
    cases:
      - {when: "has(args.dryRun) && args.dryRun == true", effect: read}

  move_file:
    effect: once
    window: 10m
    no_effect: "text.matches('^(Destination already exists|Access denied|Parent directory does not exist|ENOENT)')"
    released_by:
      write_file: "args.path == earlier.args.source"
      move_file: "args.destination == earlier.args.source"
    # The server never moves onto a path that exists, so going back destroys nothing.
    undo: {tool: move_file, args: {source: args.destination, destination: args.source}}
