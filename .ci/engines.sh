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

# install_tools FOLDER PROGRAM PACKAGE...: install conda-forge's packages in FOLDER, unless PROGRAM is already there.
install_tools() {
  [[ -x $1/bin/$2 ]] && return
  command -v micromamba >/dev/null || { echo "$2 is installed with micromamba, which is not on PATH" >&2; return 1; }
  mkdir -p "$state_root"
  flock --timeout 600 "$state_root/micromamba.lock" micromamba create -y -q -p "$1" -c conda-forge "${@:3}" >/dev/null
}

# unpack SUITES PACKAGE...: unpack packages of a newer Debian into $dir/pkg with all that they depend on, so that they
# need nothing from this machine's libraries. The first of SUITES that can supply them is used. Nothing is installed.
unpack() {
  local suite mirror apt
  [[ -e $dir/unpacked ]] && return
  install_packages debian-archive-keyring
  flock --timeout 600 "$state_root/apt.lock" apt-get update -qq
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' | awk '$2 !~ /-/ && !n++ {print $1}')
  apt=(apt-get -qq -o "Dir::Etc::SourceList=$dir/apt/sources.list" -o "Dir::Etc::SourceParts=$dir/apt/parts"
    -o "Dir::State=$dir/apt" -o "Dir::State::status=$dir/apt/status" -o "Dir::Cache=$dir/apt"
    -o APT::Sandbox::User=root -o Acquire::Retries=3)
  for suite in $1; do
    rm -rf "$dir"/{apt,pkg}
    mkdir -p "$dir"/apt/{lists/partial,archives/partial,parts} "$dir/pkg"
    touch "$dir/apt/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$dir/apt/sources.list"
    "${apt[@]}" update && "${apt[@]}" install -y --download-only --no-install-recommends "${@:2}" >/dev/null || continue
    for deb in "$dir"/apt/archives/*.deb; do dpkg-deb -x "$deb" "$dir/pkg"; done
    rm -r "$dir/apt"
    touch "$dir/unpacked"
    return
  done
  echo "none of Debian's suites ($1) could supply: ${*:2}" >&2
  return 1
}

# Run a program from what `unpack` left. Only that program sees the newer /usr. It runs in $dir, where it may leave files.
run_unpacked() {
  unshare --mount sh -ec 'mount -t overlay etc -o "lowerdir=$0/pkg/etc:/etc" /etc
    mount --bind "$0/pkg/usr" /usr; cd "$0"; exec "$@"' "$dir" "$@"
}

# Wait for the engine at socket $1, copy the base image to it from the outer Docker engine, and point the tests at it.
use_engine() {
  until_true docker -H "unix://$1" version
  docker save "${TXI_TEST_BASE_IMAGE:?name an image with Python}" | docker -H "unix://$1" load -q >/dev/null
  export DOCKER_HOST=unix://$1 TXI_TEST_CDI_DIR=/run/cdi
  docker version --format 'Testing on {{(index .Server.Components 0).Name}} {{.Server.Version}}'
}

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
  mkdir /run/cdi
}

until_true() {
  for _ in $(seq 400); do "$@" >/dev/null 2>&1 && return; sleep 0.3; done
  tail -n 20 "$dir"/*.log >&2
  "$@"
}
