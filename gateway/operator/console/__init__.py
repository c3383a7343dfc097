"""The operator's web pages. They call the API's handlers, and take their buttons from `operator/actions.py`."""
