# The policy for the demo's shop. It leaves out add_note, to show a tool that no rule names.
# Its deadlines are seconds, so that the demo need not wait for them.
tools:
  get_order: read
  list_charges: read

  charge:
    effect: once
    verify:
      tool: get_order
      args: {order: args.order}
      applied: "state.dollars == args.dollars"
      absent: "state.status == 'open'"
      absent_after: 1s
    undo: {tool: refund, args: {order: args.order}}
    owners: {system: on-call}

  refund:
    effect: once
    tier: high
    key: [order]
    allow: "args.order != ''"
    before: {tool: get_order, args: {order: args.order}, require: "state.status == 'paid'"}
    expect: {status: "'refunded'"}
    verify:
      tool: get_order
      args: {order: args.order}
      applied: "state.status == 'refunded'"
      absent: "state.status == 'paid'"
      absent_after: 1s
    approval: {expires: 24h}
    owners: {business: support-lead, system: on-call}

  # No tool shows whether a mail went out, and none takes one back.
  send_receipt:
    effect: once
    undo: {task: Tell the customer to ignore the receipt., within: 1s}
    owners: {business: support-lead}
