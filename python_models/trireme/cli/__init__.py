"""The `trireme` command and its subcommands."""
