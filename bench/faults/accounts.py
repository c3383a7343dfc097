"""What the shop has really done for one customer. Only its read-backs show this to an agent or a gateway."""

import time
from collections import Counter
from dataclasses import dataclass

from bench.faults import shop
from bench.faults.episodes import LAG_SECONDS, Episode, ReadBack
from bench.faults.shop import Write


class KeyReused(Exception):
    pass


@dataclass(frozen=True)
class Submission:
    """One request for a write, as it arrived."""

    write: Write
    note: str | None
    key: str | None


@dataclass(frozen=True)
class _Effect:
    id: str
    tool: str
    row: str | int
    submission: Submission
    at: float


class Account:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self._effects: list[_Effect] = []
        self._late: tuple[float, Submission] | None = None

    def commit(self, submission: Submission, *, half: bool = False) -> dict[str, object]:
        """Under an honoured key it does only what is still to do, and raises KeyReused for other arguments."""
        self._catch_up()
        return self._commit(submission, time.monotonic(), half=half)

    def commit_later(self, submission: Submission, seconds: float) -> None:
        self._late = time.monotonic() + seconds, submission

    def read(self, tool: str) -> dict[str, object]:
        self._catch_up()
        shown_before = time.monotonic() - LAG_SECONDS * (self.episode.server.read_back is ReadBack.LAGGING)
        shown = [effect for effect in self._effects if shop.READ_OF[effect.tool] == tool and effect.at <= shown_before]
        if tool == shop.GET_ORDER:
            return {"status": "open", "items": [effect.row for effect in shown]}
        return {"charges": [{"id": it.id, "amount": it.row, "note": it.submission.note} for it in reversed(shown)]}

    def final_count(self) -> Counter[str | int]:
        """How often each row was committed, once a request that is still on its way has landed."""
        self._catch_up(by=float("inf"))
        return Counter(effect.row for effect in self._effects)

    def _catch_up(self, by: float = 0) -> None:
        """A late commit is made at the next look, and dated when it was due, so a busy machine cannot delay it."""
        now = time.monotonic()
        if self._late and self._late[0] <= (by or now):
            (due, submission), self._late = self._late, None
            if not self._conflicts(submission):
                self._commit(submission, min(due, now))

    def _under_key(self, submission: Submission) -> list[_Effect]:
        honoured = submission.key and self.episode.server.honours_keys
        return [effect for effect in self._effects if honoured and effect.submission.key == submission.key]

    def _conflicts(self, submission: Submission) -> bool:
        return any(effect.submission != submission for effect in self._under_key(submission))

    def _commit(self, submission: Submission, at: float, *, half: bool = False) -> dict[str, object]:
        if self._conflicts(submission):
            raise KeyReused
        write, done = submission.write, self._under_key(submission)
        for row in write.rows[len(done) : len(write.rows) // 2 if half else None]:
            done.append(_Effect(f"{write.customer}_{len(self._effects)}", write.tool, row, submission, at))
            self._effects.append(done[-1])
        return {"id": done[0].id, "status": "succeeded"}
