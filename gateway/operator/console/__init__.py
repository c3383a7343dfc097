"""The operator's pages: a third door onto the functions behind the API."""
