"""One module for each command, with `add_arguments(parser)` and `run(arguments) -> exit code`.

A module's docstring is its help: a summary line, any paragraphs, and `Examples:`, each a `# comment` line and
a command line. `healthctl --help` imports all the modules, so heavy imports go inside `run`.
A new command is listed in `agent.cli.catalog`.
"""
