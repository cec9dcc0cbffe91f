"""The simulator's `vllm` command, with the faults that SIMULATOR_FAULTS names."""

import os
import signal
import sys
from pathlib import Path

from benchmarks.simulator.command import main
from benchmarks.simulator.server import Server

FAULTS = os.environ["SIMULATOR_FAULTS"].split()
CHANGED = "--max-num-batched-tokens" in sys.argv
FAILED = Path(os.environ["SIMULATOR_LAUNCHES"]).with_name("failed")
generate, served = Server._generate, []


def faulty(server, writer, body, chat):
    served.append(None)
    if "hangs" in FAULTS and len(served) > 40:
        return
    if "cuts_inputs" in FAULTS:  # The tests' tokenizer writes no spaces, so each character stands for a token.
        body["prompt"] = " ".join(body["prompt"][: 20 if CHANGED else 64])
    generate(server, writer, body, chat)


if __name__ == "__main__":
    if "serve" in sys.argv and "fails_once" in FAULTS and not FAILED.exists():
        FAILED.touch()
        sys.exit("OSError: [Errno 5] Input/output error")
    if "serve" in sys.argv and "needs_fp8" in FAULTS and "--quantization" not in sys.argv:
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    if "ignores_sigterm" in FAULTS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Server._generate = faulty
    main()
