"""The simulator's `vllm` command, with the faults that SIMULATOR_FAULTS names."""

import os
import signal
import sys

from benchmarks.simulator.command import main
from benchmarks.simulator.server import Server

FAULTS = os.environ["SIMULATOR_FAULTS"].split()
CHANGED = "--max-num-batched-tokens" in sys.argv
generate, served = Server._generate, []


def faulty(server, writer, body, chat):
    served.append(None)
    if "hangs" in FAULTS and len(served) > 40:
        return
    if "cuts_inputs" in FAULTS:  # The tests' tokenizer writes no spaces, so each character stands for a token.
        body["prompt"] = " ".join(body["prompt"][: 20 if CHANGED else 64])
    generate(server, writer, body, chat)


if __name__ == "__main__":
    if "ignores_sigterm" in FAULTS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Server._generate = faulty
    main()
