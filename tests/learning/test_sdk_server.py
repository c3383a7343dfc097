"""Learned probes work between the official SDK's client and a server of its making, whose process dies in a write."""

import json
import sys
from pathlib import Path

import pytest
from mcp import Client

from tests.support.commands import onceward

pytestmark = pytest.mark.external


def each_write(patient):
    return [
        ("scheduleVisit", {"patient": patient, "slot": f"Monday, for {patient}"}),
        ("billPatient", {"patient": patient, "amount": 30 + len(patient)}),
        ("addMedication", {"patient_id": patient, "drug": f"tea for {patient}"}),
    ]


async def test_a_lost_reply_gets_the_result_that_the_server_would_have_given(trial, tmp_path):
    (effects := tmp_path / "effects").touch()
    await onceward("init", "-o", trial.file, "--", sys.executable, Path(__file__).with_name("clinic.py"), tmp_path)
    async with trial.gateway() as agent, Client(f"{agent.url}/mcp") as client:
        for call in each_write("Ann"):
            await client.call_tool(*call)
    await trial.suggest("--write")

    results = []
    async with trial.gateway() as agent:
        for call in each_write("Bo"):
            (tmp_path / "reply").touch()
            async with Client(f"{agent.url}/mcp") as client:
                results.append(await client.call_tool(*call))
    assert [result.is_error for result in results] == [False] * 3, results
    assert [json.loads(line)["patient"] for line in effects.read_text().splitlines()] == ["Ann"] * 3 + ["Bo"] * 3
    visit, receipt, _ = (result.structured_content for result in results)
    assert {"id": 103, "patient": "Bo", "slot": "Monday, for Bo"}.items() <= visit.items()
    assert {"success": True, "invoiceId": 104, "amount": 32}.items() <= receipt.items()
