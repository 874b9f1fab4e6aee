"""What a command was asked for, and where its results go: options, the run folder and output files."""
