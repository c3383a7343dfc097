"""The client of an Onceward gateway. The modules `openai_agents`, `pydantic_ai` and `langgraph` wire a framework."""

from onceward_client.client import Onceward, Run
from onceward_client.errors import (
    ApprovalPending,
    BudgetExhausted,
    GatewayError,
    GatewayUnavailable,
    LoopDetected,
    OncewardError,
    RunEnded,
    RunStopped,
)
from onceward_client.values import Certificate, Operation, Outstanding, Receipt, Settlement, SheetStep, Usage

__all__ = [
    "ApprovalPending",
    "BudgetExhausted",
    "Certificate",
    "GatewayError",
    "GatewayUnavailable",
    "LoopDetected",
    "Onceward",
    "OncewardError",
    "Operation",
    "Outstanding",
    "Receipt",
    "Run",
    "RunEnded",
    "RunStopped",
    "Settlement",
    "SheetStep",
    "Usage",
]
