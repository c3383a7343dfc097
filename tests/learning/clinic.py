"""A clinic on the official SDK, with typed results. `python clinic.py FOLDER` serves it over stdio.

Its state is in the folder. It exits before its next write if a file `request` is there, and after it for `reply`.
"""

import json
import os
import sys
import time
from pathlib import Path

from mcp.server import MCPServer
from pydantic import BaseModel

FOLDER = Path(sys.argv[1])
clinic = MCPServer("clinic")


class Appointment(BaseModel):
    id: int
    patient: str
    slot: str


class Receipt(BaseModel):
    success: bool
    invoiceId: int
    amount: int


def rows(kind, **where):
    log = FOLDER / "effects"
    found = [json.loads(line) | {"id": n} for n, line in enumerate(log.read_text().splitlines(), 100)]
    return [row for row in found if row.pop("kind") == kind and where.items() <= row.items()]


def commit(kind, **row):
    def crash_on(name):
        if (FOLDER / name).exists():
            (FOLDER / name).unlink()
            os._exit(1)

    crash_on("request")
    with (FOLDER / "effects").open("a") as log:
        print(json.dumps({"kind": kind, **row}), file=log)
    crash_on("reply")
    return rows(kind)[-1]


@clinic.tool()
def findAppointments(patient: str) -> list[Appointment]:
    return [Appointment(**row) for row in rows("appointment", patient=patient)]


@clinic.tool()
def getChart(patientId: str) -> dict:
    drugs = [row["drug"] for row in rows("drug", patient=patientId)]
    return {"medications": drugs, "discharged": bool(rows("discharge", patient=patientId)), "asOf": time.time()}


@clinic.tool()
def getStatement(patientId: str) -> str:
    return json.dumps({"invoices": rows("invoice", patient=patientId)})


@clinic.tool()
def scheduleVisit(patient: str, slot: str) -> Appointment:
    return Appointment(**commit("appointment", patient=patient, slot=slot))


@clinic.tool()
def billPatient(patient: str, amount: int) -> Receipt:
    return Receipt(success=True, invoiceId=commit("invoice", patient=patient, amount=amount)["id"], amount=amount)


@clinic.tool()
def addMedication(patient_id: str, drug: str) -> str:
    commit("drug", patient=patient_id, drug=drug)
    return "Added."


clinic.run()
