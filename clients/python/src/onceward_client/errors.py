"""The exceptions that this package raises."""

from onceward_client.values import Receipt


class OncewardError(Exception):
    def __init__(self, message: str, receipt: Receipt | None = None) -> None:
        super().__init__(message)
        self.receipt = receipt
        """Set if a tool call's refusal is the cause."""


class GatewayError(OncewardError):
    """The gateway rejected a request, as it does one with a bad token."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class GatewayUnavailable(GatewayError):
    """The gateway or its ledger could not be reached, even after retries."""


class ApprovalPending(OncewardError):
    """A call waits for a person, and the framework cannot pause here. Resume again after the decision."""


class RunEnded(OncewardError):
    """The gateway does not let the run go on."""


class BudgetExhausted(RunEnded):
    """A budget or a sum is used up."""


class RunStopped(RunEnded):
    """An operator stopped the run or its writes, or a probe contradicted one of them."""


class LoopDetected(RunEnded):
    """The run is making no progress."""


ENDINGS: dict[str, type[RunEnded]] = {
    "budget_exhausted": BudgetExhausted,
    "run_stopped": RunStopped,
    "loop_detected": LoopDetected,
}
