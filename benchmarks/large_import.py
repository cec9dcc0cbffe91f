"""Times `txi import` on a made-up LiteLLM spend log, and measures its memory.

The log covers a day, is out of order, and has sessions. Exits 1 above 300 MB, or above a minute for each million rows.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

COLUMNS = "request_id,call_type,startTime,endTime,model,prompt_tokens,completion_tokens,session_id,cache_hit,status"
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all".split()  # noqa: SIM905


def calls(with_text: bool) -> Iterator[dict]:
    rng, day = random.Random(0), datetime(2026, 5, 4)
    pool = " ".join(rng.choices(WORDS, k=100_000))

    def text(tokens: int) -> str:
        return pool[(start := rng.randrange(200_000)) : start + 4 * tokens]

    for session in range(2**62):
        start, tokens = day + timedelta(seconds=rng.triangular(0, 86_400, 50_000)), 200
        messages = [{"role": "system", "content": pool[session % 3 :][:800]}] if with_text else []
        for turn in range(rng.randint(1, 5)):
            said, answered = rng.randint(10, 90), rng.randint(20, 200)
            times = [(start + timedelta(seconds=s)).isoformat(" ", "milliseconds") for s in (0, answered / 50)]
            values = (
                f"chatcmpl-COPY-{session:012}-{turn}",
                "acompletion",
                *times,
                "hosted_vllm/acme/chat-8b",
                tokens + said,
            )
            row = dict(
                zip(COLUMNS.split(","), (*values, answered, f"s-COPY-{session}", "False", "success"), strict=True)
            )
            if with_text:
                row["messages"] = [*messages, {"role": "user", "content": text(said)}]
                messages = [*row["messages"], {"role": "assistant", "content": text(answered)}]
            yield row
            start, tokens = start + timedelta(seconds=5 + rng.expovariate(1 / 30)), tokens + said + answered


def write_log(path: Path, rows: int, with_text: bool) -> None:
    with path.open("w") as file:
        if path.suffix == ".csv":
            print(COLUMNS, file=file)
        line = json.dumps if path.suffix == ".jsonl" else lambda row: ",".join(map(str, row.values()))
        copies = max(rows // 250_000, 1)  # Copies with other ids are quicker to make, and as slow to import.
        made = (line(row) + "\n" for row in calls(with_text))
        file.writelines(islice((text.replace("COPY", str(copy)) for text in made for copy in range(copies)), rows))


def measure(log: Path, rows: int) -> bool:
    command = [sys.executable, "-m", "txi_backend", "import", log, "--out", log.with_name("out"), "--json"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        said, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
    if status or json.loads(said)["requests"] != rows:
        sys.exit("the import failed, or lost rows")
    cpu_s, size = usage.ru_utime + usage.ru_stime, log.stat().st_size / 1e6
    print(f"{rows:,} rows ({size:,.0f} MB): {seconds:.1f} s, {cpu_s:.1f} s of CPU, {megabytes:.0f} MB of memory")
    return megabytes < 300 and seconds < 60 * max(rows / 1e6, 1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_import", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--form", choices=("jsonl", "csv", "text"), default="jsonl", help="text is jsonl with prompts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "spend-logs.csv" if args.form == "csv" else "spend-logs.jsonl")
        write_log(log, args.rows, args.form == "text")
        sys.exit(not measure(log, args.rows))


if __name__ == "__main__":
    main()
