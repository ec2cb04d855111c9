"""How long a new process takes to load a .graphq file, with an empty code cache and a warm one.

python benchmarks/loading.py model.graphq
"""

import argparse
import os
import subprocess
import sys
import tempfile

LOAD = """
import sys, time
start = time.perf_counter()
import graphq
imported, used = time.perf_counter(), time.process_time()
graphq.load(sys.argv[1])
print(
    f"import {imported - start:.2f} s, load {time.perf_counter() - imported:.2f} s "
    f"({time.process_time() - used:.2f} s of CPU)"
)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    print(f"{os.path.getsize(model):,} bytes")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm", "warm", "warm"):
            print(state, end=": ", flush=True)
            environment = {**os.environ, "GRAPHQ_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", LOAD, model], env=environment, check=True)


if __name__ == "__main__":
    main()
