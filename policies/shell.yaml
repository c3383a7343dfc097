# For mcp-shell-server. Tested against 1.1.14.
tools:
  # Running a command again is normal. Only a call whose answer was missed is taken to be retried.
  shell_execute: repeatable
