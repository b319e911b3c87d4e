"""Printing results."""


class Displayed:
    pass
