"""Runs recipes in the framework that its argument names. Each line of input is an order, and gets a line of output.

A framework takes seconds to import, so one process serves many tests.
"""

import asyncio
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import scripted_models
from onceward_client import Onceward, OncewardError, Receipt


def stay_on_loopback(event, arguments):
    """Exits, since a library's telemetry would swallow an exception."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"the framework tried to reach {host!r}", file=sys.stderr, flush=True)
        os._exit(1)


def start(model, code, url, run="order 1042", step=None, timeout=60, constants=None, saved=None):
    recipe = {"__name__": "recipe"}
    exec(code, recipe)
    if constants:
        recipe.update(constants)
        return recipe["run_step"](model, run=run, step=step, prompt="Go.")
    task = Onceward(url, timeout=timeout).run(run)
    task = task.step(step) if step else task
    if saved:
        return recipe["run_with_approvals"](model, task, "Go.", Path(saved))
    return recipe["run_step"](model, task, "Go.")


def outcome_of(result):
    """What the agent said, or that it paused, with the operations that its interruptions name."""
    if isinstance(result, dict):
        held, said = [it.value for it in result.get("__interrupt__", ())], result["messages"][-1].text
    elif hasattr(result, "interruptions"):
        held, said = result.interruptions, result.final_output
    else:
        said = getattr(result, "output", result)
        held = getattr(said, "metadata", {}).values()
    return {"paused": [(it := Receipt.of(call)) and it.operation for call in held]} if held else {"said": said}


def carry_out(turns, reports_usage=True, **order):
    script = scripted_models.Script(turns, reports_usage)
    try:
        outcome = outcome_of(asyncio.run(start(getattr(scripted_models, sys.argv[1])(script), **order)))
    except OncewardError as error:
        # As a task queue would hand it on.
        error = pickle.loads(pickle.dumps(error))
        outcome = {"raised": type(error).__name__, "message": str(error)}
    except Exception:
        outcome = {"failed": traceback.format_exc()}
    return outcome | {"model_calls": script.calls}


sys.addaudithook(stay_on_loopback)
outcomes, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    print(json.dumps(carry_out(**json.loads(line))), file=outcomes, flush=True)
