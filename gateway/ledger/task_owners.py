"""Which principal owns each MCP task. A write's task is stored on its operation, and a read's in `read_tasks`."""

from sqlalchemy import bindparam, select

from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import read_tasks
from gateway.db.tables.operations import operations

_OWNS = [
    Statement(
        select(table.c.task).where(table.c.task == bindparam("task"), table.c.principal == bindparam("principal"))
    )
    for table in (read_tasks, operations)
]
_ADD = inserting(read_tasks)


def owns(tx: Transaction, principal: str, task: bytes) -> bool:
    return any(tx.row(statement, task=task, principal=principal) for statement in _OWNS)


def add(tx: Transaction, principal: str, task: bytes) -> None:
    tx.lock([task])
    if not owns(tx, principal, task):
        tx.run(_ADD, task=task, principal=principal, at=tx.now)
