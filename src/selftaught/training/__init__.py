"""Setting up and running a stage of training. Each kind of stage has one recipe, which every command uses."""
