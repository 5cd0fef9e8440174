"""Files on disk: the run folder, atomic writes, versioned records, and downloads from the Hugging Face Hub."""
