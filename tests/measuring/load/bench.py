"""Runs a stage against a scripted server, with prompts of a known number of words."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from tests.support.scripted import DONE, END, SSE_HEAD, event
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Reporter, Target
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.folder import read_records
from txi_backend.measuring.summary import summarize
from txi_backend.measuring.workloads.workload import open_workload
from txi_backend.protocols.requests import Prompt


@dataclass
class Words:
    api: str = "chat"
    length: int = 4
    output: int = 4
    batch: int = 1
    size: int | None = None
    times: list = field(default_factory=list)
    taken: int = 0
    reused: int = 0

    def take(self, count):
        for _ in range(count):
            self.taken += 1
            self.reused += self.taken > (self.size or self.taken)
            text = f"p{self.taken}" + " w" * (self.length - 1)
            yield Prompt((text,) * self.batch, input_tokens=self.length * self.batch, output_tokens=self.output)

    def skip(self, count):
        self.taken += count

    def trace(self, lap):
        return (Prompt((f"t{due}",), output_tokens=1, due_s=due) for due in self.times)


def prepare(url, dialect="tgi", job="generate", words=None, workload=None, slo=(), key=None, **load):
    if "rate" not in load and "replay" not in load:
        load.setdefault("concurrency", 1)
    load.setdefault("workers", 1)
    config = RunConfig(server={"url": url}, workload=workload or {}, load=load, slo=list(slo))
    target = Target(url, dialect, job, "scripted", api_key=key)
    if config.load.workers > 1:  # Workers build their prompts from the config, so they cannot be given `Words`.
        settings = {"api": "chat", "input_tokens": 4, "output_tokens": words.output if words else 4, **(workload or {})}
        config = RunConfig(server={"url": url}, workload=settings, load=load, slo=list(slo))
        words = open_workload(config.workload, target, None, Reporter())
    driver = Driver(target, words or Words(), config.workload, config.load, Reporter())
    return driver, config


def measure(driver, config, folder):
    load, path = stage_loads(config.load)[0], folder / "requests.jsonl"
    path.unlink(missing_ok=True)
    client = driver.run(0, load, path, folder / "outputs.jsonl", config.objectives)
    driver.close()
    records = sorted(read_records(path), key=lambda record: record.id)
    stage = summarize(load, records, client, config)
    notes = {notice.code: notice.message for notice in stage.warnings}
    return SimpleNamespace(stage=stage, records=records, notes=notes, first=records[0] if records else None)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}], "error": None}


def text(content=" a"):
    return event(delta(content=content))


def usage(tokens, **more):
    return event({"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": tokens, **more}})


HEAD = SSE_HEAD + event(delta(role="assistant", content=""))
STOP = event(delta("stop"))
TAIL = DONE + END


def undisturbed(stage, *args, **options):
    """Run a stage whose figures a pause of the client would change, and again if the machine caused one."""
    for _ in range(5):
        if not (run := stage(*args, **options)).stage.client.pauses_s:
            break
    return run
