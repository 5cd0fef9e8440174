"""The mirror: a copy of a run in object storage, from which another machine can go on."""
