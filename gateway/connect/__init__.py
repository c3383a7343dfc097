"""`onceward connect`: a thin process for each of a client's servers, and one gateway that all of them share.

The thin process is command.py, pump.py, gateways.py and frames.py, which import only the standard library. The other
files run in the shared gateway. Start at window.py.
"""
