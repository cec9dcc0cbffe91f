"""The router, which is HAProxy: its configuration, its launch, and what it reports.

It spreads requests over replicas, and gives a queue limit to an engine that has none.

It checks no API key, since every request reaches a replica, which does.
"""

import csv
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from txi_backend.core.http import SESSION_HEADER, NoAnswer, get
from txi_backend.serving.launch import SCRATCH_VARIABLE, Launch

PROGRAM = "haproxy"
IMAGE = "docker.io/library/haproxy:3.0.25"
"""The Debian variant, since the scripts that watch a container need Bash.

Replicas that are equally busy take turns in this version. 3.2 picks one at random, which is less even.
"""
FOLDERS = "/usr/local/sbin:/usr/sbin"
PORT = 8000
"""Where it listens in a container."""
THREADS = 2
STATUS_PATH, _REPLICA_PATH = "/txi/router", "/txi/replicas"
_BUFFER_BYTES = 2**20
"""How much of a request it reads to recognize a conversation. A longer one is recognized by this much of its start."""

# HAProxy ends open requests at SIGTERM and finishes them at SIGUSR1. It reserves memory for every file that it
# may open, and a request takes two.
_SCRIPT = f"""PATH=$PATH:{FOLDERS}
file=$(mktemp "${{{SCRATCH_VARIABLE}:-/tmp}}/txi-XXXXXXXX") && printf %s "$1" > "$file" || exit
shift
files=$(ulimit -Hn) && [ "$files" -lt 131072 ] 2>/dev/null || files=131072
"$@" -n $((files * 4 / 10)) -f "$file" &
router=$!
stop() {{
  trap "" TERM INT USR1
  kill -USR1 $router
  wait $router
  exit $?
}}
trap stop TERM INT USR1
wait $router
"""

# These are PCRE patterns for a JSON body, in which \x22 is a quotation mark and \x5c a backslash. Inside a JSON string
# every quotation mark is escaped, so no prompt can pose as a field.
_OBJECT = r"(\{(?:[^{}\x22]++|\x22(?:[^\x22\x5c]++|\x5c.)*+\x22|(?2))*+\})"
_MESSAGES = rf'regsub("(?s)^.*?\x22(?:messages|input)\x22\s*:\s*\[((?:[\s,]*+{_OBJECT})++).*|^.*",\1)'
_REPLY = r"\x22role\x22\s*:\s*\x22assistant\x22"
_BEFORE_LAST_REPLY = rf'regsub("(?s)^(.*){_REPLY}.*|^.*",\1)'

# A request continues a conversation if its messages before the last reply are exactly those of an earlier request.
# A shared system prompt or shared examples seldom were a whole request. If they were, or if everybody opens with "Hi",
# many continue that one request, while a conversation does so once, or again to regenerate a reply. A history that has
# outgrown the buffer keeps its key, so it is told from shared examples by having one request open at a time.
_CONVERSATIONS = f"""\
  stick-table type binary len 8 size 200k expire 1h store http_req_cnt,conn_cur
  acl named req.fhdr({SESSION_HEADER}) -m len gt 0
  acl chat path_end /chat/completions /messages /responses
  http-request wait-for-body time 60s if chat !named
  http-request set-var(txn.before) 'req.body,{_BEFORE_LAST_REPLY},{_MESSAGES}' if chat !named
  http-request set-var(txn.earlier) var(txn.before),xxh64 if {{ var(txn.before) -m len gt 0 }}
  http-request set-var(txn.before) 'req.body,{_MESSAGES}' if chat !named
  http-request set-var(txn.now) var(txn.before),xxh64 if {{ var(txn.before) -m len gt 0 }}
  http-request unset-var(txn.before)
  http-request set-var(txn.long) bool(1) if {{ req.body_len gt {_BUFFER_BYTES - 2**16} }}
  acl long var(txn.long) -m found
  http-request set-var(txn.now) var(txn.earlier) if long
  http-request track-sc0 var(txn.earlier)
  http-request unset-var(txn.earlier) if !long {{ sc0_http_req_cnt gt 3 }} || {{ sc0_conn_cur gt 2 }}
  http-request set-var(txn.now) req.fhdr({SESSION_HEADER}),xxh64 if named
  http-request set-var(txn.earlier) var(txn.now) if named
  stick match var(txn.earlier)
  stick store-request var(txn.now)
"""
_FULL = '{"error":{"message":"The server is overloaded: its queue is full.","type":"overloaded","code":429}}'


@dataclass(frozen=True)
class Pool:
    """Where the replicas are."""

    addresses: Sequence[str]
    """HOST:PORT for each replica, or one address whose name stands for all of them."""
    uses_dns: bool = False
    slots: int = 0
    """How many replicas the one name may stand for."""
    admits: int | None = None
    """How many requests may be open for each healthy replica, where the engine cannot limit that itself."""


def installed() -> str | None:
    """The path of the program. Packages put it in a folder that only root has on PATH."""
    return shutil.which(PROGRAM) or shutil.which(PROGRAM, path=FOLDERS)


def wrapper(routing: str, listen: str, pool: Pool, health_path: str, drain_s: int) -> tuple[str, ...]:
    """The script that starts the router. `PROGRAM` follows it."""
    return ("sh", "-c", _SCRIPT, "sh", configuration(routing, listen, pool, health_path, drain_s))


def front_with(launch: Launch, pool: Pool) -> Launch:
    """The launch's router, in a container with a network of its own, for replicas at other addresses."""
    assert launch.front and launch.routing
    pool = replace(pool, admits=launch.front.admits)
    script = wrapper(launch.routing, f"0.0.0.0:{launch.front.port}", pool, launch.health_path, launch.drain_s)
    return replace(launch.front, wrapper=script)


def configuration(routing: str, listen: str, pool: Pool, health_path: str, drain_s: int) -> str:
    """A request goes to another replica only if it could not connect, so none is ever sent twice.

    Each request gets a new connection to its replica: one that is kept may be closed just as it is reused, and holds
    one of llama.cpp's threads. A replica that is slow to answer its health check under load stays in use.
    """
    lookup = " resolvers names init-addr none" * pool.uses_dns
    numbered = [] if pool.slots else list(enumerate(pool.addresses, 1))
    servers = [f"server {number} {address}{lookup}" for number, address in numbered]
    servers = servers or [f"server-template pod {pool.slots} {pool.addresses[0]}{lookup}"]
    names = "resolvers names\n  parse-resolv-conf\n  accepted_payload_size 8192\n  hold nx 2s\n" * pool.uses_dns
    routes = "".join(f"  use_backend replica-{n} if {{ path_beg {_REPLICA_PATH}/{n}/ }}\n" for n, _ in numbered)
    alone = "".join(
        f"backend replica-{n}\n  http-request replace-path ^{_REPLICA_PATH}/{n}(.*) \\1\n  {server}\n"
        for (n, _), server in zip(numbered, servers, strict=False)
    )
    tracking = [f"{server} track replicas/{n}" for (n, _), server in zip(numbered, servers, strict=False)]
    listed = "\n  ".join
    reads = f"backend first-replica\n  balance first\n  {listed(tracking)}\n" if tracking else ""
    routes += "  use_backend first-replica if METH_GET\n" if tracking else ""
    limit = (
        f"  http-request set-var(txn.room) nbsrv,mul({pool.admits})\n"
        f"  http-request return status 429 content-type application/json string '{_FULL}'"
        " if !METH_GET { nbsrv gt 0 } { be_conn,sub(txn.room) gt 0 }\n"
    ) * bool(pool.admits)
    return f"""\
global
  nbthread {THREADS}
  noreuseport
  tune.bufsize {_BUFFER_BYTES}
  tune.maxrewrite 1024
  max-spread-checks 100ms
  hard-stop-after {drain_s}s
{names}defaults
  mode http
  option http-no-delay
  option http-server-close
  option abortonclose
  retries 0
  timeout connect 5s
  timeout http-keep-alive 20s
  timeout client 24h
  timeout server 24h
frontend front
  bind {listen}
  use_backend status if {{ path_beg {STATUS_PATH} }}
{routes}  default_backend replicas
backend replicas
  balance leastconn
{_CONVERSATIONS * (routing == "auto")}{limit}\
  retries 3
  retry-on conn-failure
  option redispatch 1
  option httpchk
  http-check send meth GET uri {health_path} ver HTTP/1.1 hdr Host localhost
  http-check expect status 200
  timeout check 60s
  default-server check inter 5s fastinter 250ms downinter 250ms fall 3 rise 1 observe layer4 error-limit 1
  {listed(servers)}
{reads}{alone}backend status
  stats uri {STATUS_PATH}
  stats scope replicas
"""


def replica_urls(url: str) -> list[str]:
    """The URL of each healthy replica, if this is the URL of a router that can reach each one alone."""
    known = [each for each in status(url) or () if each.is_healthy and each.name.isdigit()]
    return [replica_url(url, int(each.name)) for each in known]


def replica_url(url: str, number: int) -> str:
    """The URL under which the router at `url` passes every request to this one replica, counted from 1."""
    return f"{url}{_REPLICA_PATH}/{number}"


@dataclass(frozen=True)
class ReplicaStatus:
    is_healthy: bool
    requests: int
    name: str


def status(url: str | None, timeout_s: float = 5) -> list[ReplicaStatus] | None:
    """What the router at this URL knows of each replica, or None if it does not answer."""
    try:
        code, page = get(f"{url}{STATUS_PATH}?stats;csv", {}, timeout_s, 2**22) if url else (0, b"")
    except NoAnswer:
        return None
    if code != 200 or not page.startswith(b"# pxname,svname,"):
        return None
    rows = [row for row in csv.DictReader(page.decode(errors="replace").splitlines()) if row["svname"] != "BACKEND"]
    # A replica counts as up before its first check, so the check's own result decides.
    return [
        ReplicaStatus("L7OK" in (row.get("check_status") or ""), int(row.get("stot") or 0), row["svname"])
        for row in rows
    ] or None
