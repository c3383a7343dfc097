"""The console's words and colours for the gateway's own names."""

_TONES = {
    "good": "succeeded confirmed executed approved used applied as_planned active complete settled done holds",
    "bad": "errored contradicted denied refused rejected stopped blocked overdue not_as_planned changed deny "
    "high fails duplicated",
    "warn": "unknown exhausted warned pending_cancel incomplete unsettled unclassified drifted to_accept formality "
    "absent neither partly unchanged withdrawn stuck lost conflict undo_overdue loop",
    "info": "held waiting approval sent awaiting_input replayed joined planned to_send once",
}
TONES = {name: tone for tone, names in _TONES.items() for name in names.split()}
"""Any other name is grey."""

KINDS = {
    "approval": "Approvals",
    "unknown": "Unknown",
    "contradicted": "Contradicted",
    "duplicated": "Happened twice",
    "stopped": "Stopped",
    "exhausted": "At a limit",
    "stuck": "Stuck undos",
    "overdue": "Overdue",
}

EVENTS = {
    "held": "Held for approval",
    "shown": "Evidence shown",
    "asked_again": "Approval asked for again",
    "joined": "A retry joined it in flight",
    "replayed": "A retry got the stored result",
    "refused": "It held back a call",
    "repeat_confirmed": "Confirmed as a deliberate repeat",
    "unknown": "Outcome unknown",
    "settled": "Settled",
    "held_back": "It held back a call until the verdict",
    "duplicated": "It happened twice: here, and as",
    "late_answer": "The answer came late",
    "undo_ordered": "Compensation ordered",
    "undo_overdue": "Compensation overdue",
    "exhausted": "Reached a limit",
    "planned": "Plan declared",
    "loop": "Loop found",
    "stood_for_undo": "It stood for another run's undo",
    "erased": "Its subject was erased",
    "withdrawn": "Withdrawn from approval",
    "limit_cleared": "No limit holds it up any more",
}

STATES = {
    "held": "It has not been sent. It is waiting for approval, or for the agent to call again.",
    "denied": "It was denied, and never sent.",
    "sent": "It has been sent, and its answer has not come yet.",
    "awaiting_input": "The server has asked the caller for input.",
    "errored": "The server answered with an error. It may have had its effect all the same.",
    "unknown": "It may or may not have happened.",
    "not_applied": "It is on record as having had no effect, so the same call can be sent again.",
    "released": "It has been undone or released, so the same content can be sent again.",
    "shadowed": "It was recorded in shadow mode, and never sent.",
}

FINDINGS = {
    "applied": "The probe finds the effect.",
    "as_planned": "The probe finds the planned change.",
    "absent": "The effect is not there.",
    "unchanged": "Nothing has changed.",
    "changed": "The state has changed, but perhaps not by this write.",
    "partly": "Only part of the effect is there.",
    "already_there": "The effect is there, but it was there before the write too.",
}

OUTSTANDING = {
    "planned": "has not been sent",
    "awaiting_approval": "is waiting for approval",
    "not_executed": "had no effect",
    "undone": "was undone",
    "unknown": "may or may not have happened",
    "pending_cancel": "is waiting for its compensation",
    "unconfirmed": "has not been confirmed by a probe, or accepted",
    "contradicted": "was contradicted by a probe",
    "not_compensated": "was left standing by the compensation",
}

RETRY_FROM = {"before": "Before this step", "after_update": "After its update", "after_handoff": "After its handoff"}
