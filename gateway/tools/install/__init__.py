"""Puts the gateway into the config files of a user's clients, and takes it out again."""
