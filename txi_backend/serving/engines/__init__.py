"""What to run: one file an engine, and this table. The automatic choice takes the first one that fits."""

from txi_backend.serving.engines import builtin, llamacpp, sglang, tei, tgi, trtllm, vllm
from txi_backend.serving.engines.base import Engine

ENGINES: dict[str, Engine] = {
    engine.name: engine
    for engine in (tgi.ENGINE, tei.ENGINE, vllm.ENGINE, sglang.ENGINE, llamacpp.ENGINE, trtllm.ENGINE, builtin.ENGINE)
}
