"""Each module here is the subcommand of its name.

Its docstring is the help, `add_arguments(parser)` declares its options, and `run(options)` returns a `Status`. All are
imported on every start, so optional packages are imported inside functions.
"""
