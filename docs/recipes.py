"""Runs the code of recipes.md, which downloads models: ``python docs/recipes.py [SECTION ...]``."""

import re
import sys
from pathlib import Path

if __name__ == "__main__":
    opening, *sections = Path(__file__).with_suffix(".md").read_text("utf-8").split("\n## ")
    wanted = {name.lower() for name in sys.argv[1:]}
    for section in sections:
        if (title := section.partition("\n")[0]).lower() in wanted or not wanted:
            print(f"== {title}", flush=True)
            blocks = re.findall(r"^```py\n(.*?)^```", opening + section, re.DOTALL | re.MULTILINE)
            exec(compile("".join(blocks), title, "exec"), {})
