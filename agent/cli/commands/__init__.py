"""One module a subcommand, with `add_arguments(parser)` and `run(arguments) -> exit code`.

A module's docstring is its help. `healthctl --help` imports them all, so heavy imports go inside `run`.
"""
