"""One module for each subcommand: it parses the arguments, calls the library and prints the result."""
