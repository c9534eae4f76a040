"""Effects: the loop and its files. Only this layer touches clocks, files or the terminal."""
