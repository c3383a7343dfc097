"""Everything that can go wrong, and how often it does under one seed."""

from collections import Counter

STEPS = [
    f"{side} {step}" for step in ("claim commit", "send", "outcome commit", "delivery") for side in ("before", "after")
]

# The chance of each fault at one opportunity.
CHANCES = {
    "caller retries at once": 0.15,
    "caller hangs up": 0.15,
    "caller cancels": 0.05,
    "answer to caller lost": 0.05,
    "caller rewords": 0.3,
    "agent restarts": 0.25,
    "token is used again": 0.3,
    "token is used by another": 0.2,
    "no connection": 0.05,
    "turned away": 0.05,
    "request lost": 0.08,
    "request lands after the reset": 0.04,
    "declined": 0.05,
    "rate limited": 0.05,
    "error before commit": 0.06,
    "error after commit": 0.1,
    "reply lost": 0.1,
    "late answer": 0.1,
    "effect is slow to show": 0.25,
    "probe fails": 0.15,
    "probe talks nonsense": 0.1,
    "probe's answer is stale": 0.2,
    "commit fails": 0.02,
    "commit stalls": 0.01,
    "acknowledgement lost": 0.04,
    "ledger outage": 0.06,
    "clock jumps forward": 0.06,
    "clock jumps back": 0.04,
    "crash at any time": 0.04,
    "pause at any time": 0.04,
    # Every call is delivered, and only some are claimed and sent.
    **{f"{stop} {step}": 0.015 if "delivery" in step else 0.04 for stop in ("crash", "pause") for step in STEPS},
}
# Tokens and comparisons go wrong only when several things meet. So some seeds use one tool, and mostly these faults.
FOCUSES = {
    "build": ("token is used again", "token is used by another", "caller retries at once", "agent restarts"),
    "stock": ("effect is slow to show", "request lost", "error before commit", "error after commit"),
}


class Faults:
    """Each seed leaves some faults out and makes others common: an even mix seldom gets deep into any of them."""

    def __init__(self, random, note):
        self.struck = Counter()
        self.active = True
        self._random = random
        self._note = note
        self.focus = random.choice((*FOCUSES, *[None] * 8))
        factors = (0, 0, 0, 1) if self.focus else (0, 0, 1, 1, 3)
        self._chances = {fault: chance * random.choice(factors) for fault, chance in CHANCES.items()}
        self._chances |= {fault: 2 * CHANCES[fault] for fault in FOCUSES.get(self.focus, ())}

    def strikes(self, fault, whom):
        if not self.active or self._random.random() >= self._chances[fault]:
            return False
        self.struck[fault] += 1
        self._note(whom, f"FAULT {fault}")
        return True
