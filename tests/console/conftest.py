from tests.console.browser import page  # noqa: F401
