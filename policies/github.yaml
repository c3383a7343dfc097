# For GitHub's MCP server. NOT RUN against it: written from the tool list in github/github-mcp-server at 64a49f34
# (August 2026), with the tools behind feature flags. Its error texts are from that source, and from recorded runs.
tools:
  find_duplicate: read
  get_code_quality_finding: read
  get_code_scanning_alert: read
  get_commit: read
  get_copilot_space: read
  get_dependabot_alert: read
  get_discussion: read
  get_discussion_comments: read
  get_file_blame: read
  get_file_contents: read
  get_gist: read
  get_global_security_advisory: read
  get_label: read
  get_latest_release: read
  get_me: read
  get_notification_details: read
  get_release_by_tag: read
  get_repository_tree: read
  get_secret_scanning_alert: read
  get_tag: read
  get_team_members: read
  get_teams: read
  github_support_docs_search: read
  issue_dependency_read: read
  issue_read: read
  list_branches: read
  list_code_scanning_alerts: read
  list_commits: read
  list_copilot_spaces: read
  list_dependabot_alerts: read
  list_discussion_categories: read
  list_discussions: read
  list_gists: read
  list_global_security_advisories: read
  list_issue_fields: read
  list_issue_types: read
  list_issues: read
  list_label: read
  list_org_repository_security_advisories: read
  list_pull_requests: read
  list_releases: read
  list_repository_collaborators: read
  list_repository_security_advisories: read
  list_secret_scanning_alerts: read
  list_starred_repositories: read
  list_tags: read
  projects_get: read
  projects_list: read
  search_code: read
  search_commits: read
  search_issues: read
  search_orgs: read
  search_pull_requests: read
  search_repositories: read
  search_users: read
  ui_get: read

  # An agent waits for a workflow, its checks or a review with these.
  actions_get: &polled {effect: read, poll: true}
  actions_list: *polled
  get_job_logs: *polled
  list_notifications: *polled
  pull_request_read: *polled

  # These set a state. GitHub keeps one reaction of a kind for each user, and merges a pull request only once.
  add_issue_comment_reaction: idempotent
  add_issue_reaction: idempotent
  add_pull_request_review_comment_reaction: idempotent
  add_sub_issue: idempotent
  dismiss_notification: idempotent
  issue_dependency_write: idempotent
  manage_notification_subscription: idempotent
  manage_repository_notification_subscription: idempotent
  mark_all_notifications_read: idempotent
  merge_pull_request: idempotent
  remove_sub_issue: idempotent
  reprioritize_sub_issue: idempotent
  request_pull_request_reviewers: idempotent
  resolve_review_thread: idempotent
  set_issue_fields: idempotent
  star_repository: idempotent
  sub_issue_write: idempotent
  unresolve_review_thread: idempotent
  unstar_repository: idempotent
  update_gist: idempotent
  update_issue_assignees: idempotent
  update_issue_body: idempotent
  update_issue_labels: idempotent
  update_issue_milestone: idempotent
  update_issue_state: idempotent
  update_issue_title: idempotent
  update_issue_type: idempotent
  update_pull_request: idempotent
  update_pull_request_body: idempotent
  update_pull_request_branch: idempotent
  update_pull_request_draft_state: idempotent
  update_pull_request_state: idempotent
  update_pull_request_title: idempotent

  add_issue_comment: &adds
    effect: once
    # GitHub refused the request that makes the change, or the server stopped before that request. A 5xx or a timeout
    # proves nothing, and nor does the failure of a later request, such as one that sets a new issue's fields.
    no_effect: &refused >-
      text.matches(r'^failed to (create (issue|comment|pull request|branch|gist|repository|commit|tree)'
      + r'|create/update file|update reference|fork repository|add reply to pull request comment'
      + r'|run workflow|rerun (workflow run|failed jobs)): '
      + r'((POST|PUT|PATCH) \S+: 4(0[013459]|10|22|29) |GitHub (API|secondary) rate limit exceeded|Validation Failed'
      + r'|Repository creation failed|Reference (already exists|cannot be updated)|Update is not a fast forward)')
      || text.matches(r'^(missing required parameter: |SHA mismatch: |File already exists at '
      + r'|failed to (verify file SHA|check if file exists|get (branch reference|base commit|reference)): )')
  add_pull_request_review_comment: once
  add_reply_to_pull_request_comment: *adds
  assign_copilot_to_issue: once
  assign_copilot_to_issue_with_intent: once
  create_branch: *adds
  create_gist: *adds
  create_issue: *adds
  create_pull_request: *adds
  create_pull_request_with_copilot: once
  create_repository: *adds
  delete_repository: once
  fork_repository: *adds

  # The same call is wanted again after each push, so only one whose answer was missed is taken to be retried.
  request_copilot_review: repeatable
  delete_pending_pull_request_review: repeatable

  create_or_update_file:
    effect: once
    no_effect: *refused
    released_by:
      delete_file: &same_file >-
        args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.branch == earlier.args.branch && args.path == earlier.args.path
  delete_file:
    effect: once
    no_effect: *refused
    released_by:
      create_or_update_file: *same_file
  push_files: *adds

  add_comment_to_pending_review:
    effect: once
    released_by:
      delete_pending_pull_request_review: >-
        args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.pullNumber == earlier.args.pullNumber
      pull_request_review_write: >-
        args.method == 'delete_pending' && args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.pullNumber == earlier.args.pullNumber
  create_pull_request_review:
    effect: once
    released_by:
      # With an event the review was posted at once, and the end of a later, pending one does not take it back.
      submit_pending_pull_request_review: &ends_the_pending_review >-
        !has(earlier.args.event) && args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.pullNumber == earlier.args.pullNumber
      delete_pending_pull_request_review: *ends_the_pending_review
  submit_pending_pull_request_review:
    effect: once
    released_by:
      # A review with an event is posted at once, and leaves nothing new to submit.
      create_pull_request_review: >-
        !has(args.event) && args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.pullNumber == earlier.args.pullNumber

  # These do several jobs, chosen by `method`.
  pull_request_review_write:
    effect: once
    # A pending review is opened, then submitted or deleted, and then the next may be opened in the same words.
    released_by:
      pull_request_review_write: >-
        [args, earlier.args].exists(it, it.method == 'create' && !has(it.event))
        && [args, earlier.args].exists(it, it.method in ['submit_pending', 'delete_pending'])
        && args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.pullNumber == earlier.args.pullNumber
    cases:
      - {when: "has(args.method) && args.method in ['resolve_thread', 'unresolve_thread']", effect: idempotent}
  issue_write:
    effect: once
    no_effect: *refused
    cases:
      - {when: "has(args.method) && args.method == 'update'", effect: idempotent}
  label_write:
    effect: once
    released_by:
      label_write: >-
        args.method == 'delete' && args.owner == earlier.args.owner && args.repo == earlier.args.repo
        && args.name == earlier.args.name
    cases:
      - {when: "has(args.method) && args.method in ['update', 'delete']", effect: idempotent}
  discussion_comment_write:
    effect: once
    cases:
      - when: "has(args.method) && args.method in ['update', 'delete', 'mark_answer', 'unmark_answer']"
        effect: idempotent
  projects_write:
    effect: once
    cases:
      - when: "has(args.method) && args.method in ['add_project_item', 'update_project_item', 'delete_project_item']"
        effect: idempotent
  actions_run_trigger:
    effect: once
    no_effect: *refused
    # Running a workflow again after a fix is normal, and the fix is often pushed where the gateway cannot see.
    window: 5m
    cases:
      - when: "has(args.method) && args.method in ['cancel_workflow_run', 'delete_workflow_run_logs']"
        effect: idempotent
