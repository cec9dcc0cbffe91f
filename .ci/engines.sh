# Shared by the scripts beside it. Debian, as root.
state_root=${TXI_CI_DIR:-/var/tmp/txi-ci}

# Scripts that run side by side take turns, since apt fails where another holds its lock.
install_packages() (
  mkdir -p "$state_root"
  exec 9>"$state_root/apt.lock"
  flock --timeout 600 9
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null 9>&-
)

# Run this script again in namespaces of its own. All that it starts ends with it, and the machine's network is untouched.
reenter() { TXI_CI_INSIDE=$0 exec unshare --net --mount --pid --fork --mount-proc --kill-child "$0" "$@"; }
outside() { [[ ${TXI_CI_INSIDE:-} != "$0" ]]; }

# Not `exec`: as process 1, this shell must stay to reap what the tests orphan.
run_command() { "$@"; exit; }

isolate() {
  ip link set lo up
  # The outer Docker engine, which has the images, must stay in reach when /run is replaced.
  local socket=${DOCKER_HOST:-unix:///run/docker.sock}
  if [[ -S ${socket#unix://} ]]; then
    touch "$dir/outer.sock"
    mount --bind "${socket#unix://}" "$dir/outer.sock"
    export DOCKER_HOST=unix://$dir/outer.sock
  fi
  mount -t tmpfs run /run
}

until_true() {
  for _ in $(seq 400); do "$@" >/dev/null 2>&1 && return; sleep 0.3; done
  tail -n 20 "$dir"/*.log >&2
  "$@"
}
