"""Shell scripts that start a server and make up for what its engine lacks. The server's command follows each.

They need nothing of txi, so they are the same in every runtime and export. Keys reach them only as variables.
"""

from pathlib import Path

from txi_backend.serving.launch import SCRATCH_VARIABLE

VLLM_MIDDLEWARE = "txi_gate.RequireKey"

_PRIVATE_FOLDER = f'folder=$(mktemp -d "${{{SCRATCH_VARIABLE}:-/tmp}}/txi-XXXXXXXX")'


def vllm_gate() -> tuple[str, ...]:
    """Let vLLM import `VLLM_MIDDLEWARE`."""
    script = f"""set -e
{_PRIVATE_FOLDER}
printf %s "$1" > "$folder/txi_gate.py"
shift
PYTHONPATH="$folder${{PYTHONPATH:+:$PYTHONPATH}}" exec "$@"
"""
    return ("sh", "-c", script, "sh", Path(__file__).with_name("vllm_gate.py").read_text())


def sglang_key(variable: str) -> tuple[str, ...]:
    """Give SGLang the key in a file that only its user can read. YAML takes a block's text as it is."""
    script = f"""set -e
{_PRIVATE_FOLDER}
(umask 077; printf 'api-key: |2-\\n  %s\\n' "${{{variable}:?}}" > "$folder/key.yaml")
exec "$@" --config "$folder/key.yaml"
"""
    return ("sh", "-c", script, "sh")


def llamacpp_drain(address: str, port: int, drain_s: int) -> tuple[str, ...]:
    """Hold SIGTERM back while llama-server has open requests, which it would drop. Only that wait needs Bash.

    Its metrics miss a request that is on its way from the queue to a slot, so they must show none three times in a row.
    """
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    until_idle = f"""is_busy() {{
  printf "GET /metrics HTTP/1.0\\r\\nAuthorization: Bearer %s\\r\\n\\r\\n" "$LLAMA_API_KEY" >&3
  grep -Eq "^llamacpp:requests_(processing|deferred) [^0]" <&3
}}
idle=0
while ((SECONDS < {drain_s} && idle < 3)); do
  if is_busy 2>/dev/null 3<>/dev/tcp/{host}/{port}; then idle=0; else idle=$((idle + 1)); fi
  sleep 0.1
done
"""
    # Its images keep the program in /app, or in their working folder.
    script = """until_idle=$1 PATH=$PATH:/app:.
shift
"$@" &
server=$!
stop() {
  trap "" TERM INT
  bash -c "$until_idle"
  kill -TERM $server
  wait $server
  exit
}
trap stop TERM INT
wait $server
"""
    return ("sh", "-c", script, "sh", until_idle)
