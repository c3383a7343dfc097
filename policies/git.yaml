# For mcp-server-git. Tested against 2026.10.19.
tools:
  git_status: read
  git_diff: read
  git_diff_staged: read
  git_diff_unstaged: read
  git_log: read
  git_show: read
  git_branch: read

  git_add: idempotent
  git_reset: idempotent
  git_checkout: idempotent

  # What a commit holds is not in its arguments, so the same message is a retry until something new is staged.
  # As `repeatable`, a retry whose first reply was lost beyond the gateway would be sent, and be told of an error.
  git_commit:
    effect: once
    # Changes may also be staged where the gateway cannot see. The server itself refuses an empty commit.
    window: 10m
    # Nothing staged, a path that is not allowed, a hook that says no, a lock, or an unmerged file.
    no_effect: >-
      text.contains('No changes staged for commit')
      || text.contains('is outside the allowed repository')
      || text.matches(r"^[^\n]*Hook\('[^']*(pre-commit|commit-msg)'\) failed")
      || text.matches(r'^[^\n]*(Lock for file|[0-7]{6} [0-9a-f]{40} [1-3]\t)')
    # It goes by time and not by a `before`, which would block the first commit: git_log fails where there is none.
    # It has no `absent`: the commit may be on a branch that is no longer checked out.
    verify:
      tool: git_log
      args:
        repo_path: args.repo_path
        start_timestamp: string(int(timestamp(operation.sent_at)))
        end_timestamp: string(int(timestamp(operation.sent_at)) + 600)
        max_count: "50"
      applied: >-
        (state + '\nCommit: ').contains('\nMessage: ' + args.message + '\n\nCommit: ')
    released_by:
      git_add: >-
        !text.startsWith('No changes were staged')
        && (args.repo_path in [earlier.args.repo_path, earlier.args.repo_path + '/']
        || args.repo_path + '/' == earlier.args.repo_path)

  git_create_branch:
    effect: once
    window: 10m
    # The server refuses a name that is taken, so a call that failed is always safe to send again.
    no_effect: true
    before: {tool: git_branch, args: {repo_path: args.repo_path, branch_type: "'local'"}}
    verify:
      tool: git_branch
      args: {repo_path: args.repo_path, branch_type: "'local'"}
      applied: (state + '\n').contains(' ' + args.branch_name + '\n')
      # Only a branch that was seen can be seen to go. One whose reply was lost may still be on its way.
      absent: >-
        operation.check == 'confirmed' && !(state + '\n').contains(' ' + args.branch_name + '\n')
      absent_after: 1ms
