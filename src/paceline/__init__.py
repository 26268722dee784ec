"""Train image classifiers on one machine or many, with one command."""

__version__ = "0.1.0"
