"""Reading files as the writer of a text store does, without a store."""

from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.documents import read_file_documents


def read_documents(files, *, column=None, encoding=None, notes=None):
    chosen = []
    for path in files:
        yield from read_file_documents(path, column, encoding, chosen, notes or Notes())
