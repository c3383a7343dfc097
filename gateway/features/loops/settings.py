from dataclasses import dataclass

WINDOW = 50


@dataclass(frozen=True, slots=True)
class LoopRule:
    warn: int = 3
    block: int = 5
    unnamed_runs: bool = False
