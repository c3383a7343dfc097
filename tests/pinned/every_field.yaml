principals:
  bot: {token: bot-token, tools: ["*"], autonomy: high, budgets: {run: {calls: 9}}}
budgets:
  run: {calls: 200, writes: 20, cost: 1.5}
  principal: {writes: 100, per: 1h}
loops: {warn: 4, block: 6}
upstreams:
  shop:
    url: http://127.0.0.1:9/mcp
    default: once
    tools:
      "get_*": read
      plain: once
      cancel: {effect: idempotent, forward_key: {header: Idempotency-Key}}
      mail: {effect: repeatable, key: [to, thread.id], approval: true, capture: true, undo: {task: "Say it's wrong"}}
      refund:
        mode: enforce
        key: {name: refund, of: ["args.order.id"], compare: [amount]}
        ignore: [reason, meta.note]
        window: 1h
        scope: principal
        require_key: true
        many_per_step: true
        on_repeat: refuse
        no_effect: "text.contains('é')"
        released_by: {cancel: "args.id == earlier.result.id"}
        answer_within: 20s
        poll: true
        sums: [{of: args.amount, max: 10.50, per: 1d, by: args.customer}, {of: args.amount, max: 3, name: each}]
        capture: {rate: 0.1, max_size: 1KiB, mask: [card], mask_patterns: ['\d{4}']}
        sensitive: [card.number]
        forward_key: {arg: options.key, within: 24h}
        tier: high
        allow: "args.amount < 500"
        before: {tool: get_order, args: {id: args.id, all: "true"}, require: state.open, ignore: [at]}
        expect: {status: "'refunded'", balance: "state.balance - args.amount"}
        verify: {tool: get_order, upstream: shop, applied: state.done, absent: "!state.done", absent_after: 30s}
        approval: {when: "args.amount > 100", expires: 2h, then: send, min_review: 5s}
        undo: {kind: counter_entry, tool: cancel, args: {id: result.id}, within: 1h}
        owners: {business: Billing, system: Platform}
        shadow_result: {id: operation.id}
        cases:
          - {when: "has(args.small)", tier: draft, on_unknown: continue, forward_key: false}
