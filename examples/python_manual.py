"""Write the topics of Python's reference manual as JSON Lines: python examples/python_manual.py OUT.jsonl"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

out = Path(sys.argv[1])
out.parent.mkdir(parents=True, exist_ok=True)
# Several topics print the same page.
out.write_text("".join(json.dumps({"text": text}) + "\n" for text in sorted(set(topics.values()))), encoding="utf-8")
