# Named, timed steps, two at a time. Sourced by a script whose arguments, if any, choose among them.

chosen=("$@")
declared=()
started=()
results=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$results"' EXIT

# step NAME COMMAND...: start it once a slot is free. Its output is shown whole when it ends.
step() {
  declared+=("$1")
  [[ ${#chosen[@]} == 0 || " ${chosen[*]} " == *" $1 "* ]] || return 0
  while (($(jobs -pr | wc -l) >= 2)); do sleep 0.2; done
  started+=("$1")
  run_step "$@" &
}

# optional NAME COMMAND...: a step that runs only when it is asked for by name.
optional() {
  [[ ${#chosen[@]} == 0 ]] || step "$@"
}

run_step() {
  local name=$1 start=$SECONDS verdict=ok
  shift
  set +e # not `||`, which would turn -e off inside the step too
  (set -e; "$@") >"$results/$name.log" 2>&1
  (($? == 0)) || verdict=FAILED
  printf '%-6s %-10s %4d s\n' $verdict "$name" $((SECONDS - start)) >"$results/$name"
  { printf '\n==== '; cat "$results/$name" "$results/$name.log"; } >"$results/$name.shown"
  flock "$results" cat "$results/$name.shown"
}

passed() { grep -qs '^ok' "$results/$1"; }

# prerequisite NAME COMMAND...: a step that must pass before the later ones start.
prerequisite() {
  step "$@"
  [[ " ${started[*]} " == *" $1 "* ]] || return 0
  wait $!
  passed "$1" || finish
}

# debian PACKAGE...: install those that are missing. Steps take turns, since apt does not wait for itself.
debian() (
  flock 9
  [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]] || return 0
  local root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || root=(sudo "${root[@]}")
  "${root[@]}" apt-get update -qq
  "${root[@]}" apt-get install -qq -y --no-install-recommends "$@"
) 9>"$results/apt.lock"

# conda_forge DIRECTORY ARGUMENT...: a fresh environment of conda-forge's packages.
conda_forge() (
  flock 9
  command -v micromamba >/dev/null || { echo "this step needs micromamba on the PATH"; exit 1; }
  rm -rf "$1"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
) 9>"$results/conda.lock"

# Wait for every step, list them, and exit: with 0 only if all that were asked for ran and passed.
finish() {
  local name status=0
  wait
  printf '\n==== %d s in all\n' $SECONDS
  for name in "${chosen[@]:-${declared[@]}}"; do
    cat "$results/$name" 2>/dev/null || echo "FAILED $name did not run"
    passed "$name" || status=1
  done
  exit $status
}
