"""The scripted server behind a fault chosen by the FAULT variable. It stands in for an engine's program or image."""

import os
import pathlib
import resource
import signal
import socket
import subprocess
import sys
import threading
import time

import scripted

fault, key = os.environ.get("FAULT", ""), os.environ.get("API_KEY", "")
port = int(sys.argv[sys.argv.index("--port") + 1])
print(f'Args {{ api_key: Some("{key}"), token: {os.environ.get("HF_TOKEN")} }}', flush=True)  # As TGI does.
print("open files:", resource.getrlimit(resource.RLIMIT_NOFILE)[0])
print("devices:", sorted(str(p) for p in pathlib.Path("/dev").rglob("*") if p.name.startswith(("kfd", "renderD"))))
print("visibility:", sorted(name for name in os.environ if name.endswith("VISIBLE_DEVICES")), flush=True)

if fault == "crash":
    time.sleep(0.3)
    sys.exit("torch.OutOfMemoryError: CUDA out of memory")
elif fault == "oom":
    hoard = []
    for _ in range(64):
        hoard.append(os.urandom(16 << 20))
    sys.exit("the memory limit did not hold")
elif fault == "silent":
    time.sleep(600)
elif fault == "unhealthy":
    with socket.create_server(("0.0.0.0" if port == 80 else "127.0.0.1", port)) as listener:
        while True:
            print("Connected\nReady", flush=True)
            with listener.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(b"HTTP/1.1 503 X\r\nContent-Length: 0\r\n\r\n")
elif fault == "noisy":
    print("Traceback (most recent call last):\nERROR harmless", flush=True)
elif fault == "cpu":
    print("WARN Using CPU instead", flush=True)
elif fault == "workers":  # Like an engine's shards: in sessions of their own, and deaf to SIGTERM.
    deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", deaf], start_new_session=True)
elif fault == "mortal":  # Dies when the test makes the file that DIE names.

    def die():
        while not pathlib.Path(os.environ["DIE"]).exists():
            time.sleep(0.02)
        print("CUDA out of memory", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die, daemon=True).start()


def finish_requests(*_):
    """Like an engine that drains, it takes longer to end than a benchmark's server would be given."""
    time.sleep(2.5)
    print("drained", flush=True)
    time.sleep(0.5)  # For whoever follows its log.
    os._exit(0)


class Counting(scripted.Scripted):
    """Its /metrics has TGI's request counter, which the idle timeout reads."""

    def __init__(self, **settings):
        super().__init__(script_get=self.count, **settings)
        if fault == "drains":
            signal.signal(signal.SIGTERM, finish_requests)

    def count(self, call):
        return [scripted.response(b"tgi_request_count %d\n" % len(self.calls))] if call.path == "/metrics" else None


scripted.Scripted = Counting
sys.argv += os.environ.get("SCRIPTED", "").split()
scripted.main()
