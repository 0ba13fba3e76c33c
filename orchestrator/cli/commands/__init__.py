"""One file of commands for each subject. A command reads its arguments, calls the API and hands the result to a view.

A command's docstring is its help. It imports its view when it runs, so that `--help` loads neither rich nor pydantic.
"""
