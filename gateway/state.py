"""Finds the user's state folder, which keeps the gateway's own files out of every project."""

from pathlib import Path

import platformdirs


def folder() -> Path:
    """It may not exist yet."""
    return platformdirs.user_state_path("onceward")
