"""One module for each command. Each defines:

- `Arguments`, the dataclass that tyro fills from the command line. Its docstrings are the command's help.
- `run(arguments)`, which calls the library and prints the result. It imports the library only then, because help and
  completion must not wait for PyTorch. It may return an exit status.
- Optionally `preprocess(words)`, which checks or rewrites the command line before tyro reads it.
"""
