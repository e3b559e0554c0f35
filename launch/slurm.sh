#!/usr/bin/env bash
#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR2@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Do not add --no-kill: a job that has lost this script's machine would idle until its time limit.
set -euo pipefail

fail() {
    echo "Error: $2" >&2
    exit "$1"
}

is_alive() {
    kill -0 "$1" 2>/dev/null
}

# Also checks the config, before any machine has started Ray.
run_folder() {
    python - "$@" <<'PYTHON'
import sys
from launch.config.loader import load_config
from trainer.core.errors import UserError
try:
    print(load_config(sys.argv[1], sys.argv[2:]).run.dir or "")
except UserError as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2)
PYTHON
}

# Runs on each machine. The trap makes it outlast Ray, which gets the same signal.
# shellcheck disable=SC2317
ray_node() {
    trap : TERM
    folder=$(mktemp --directory "${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID-XXXX") || exit
    ray start --block --object-store-memory=2000000000 --temp-dir="$folder" "$@"
    trap '' TERM
    [[ ${RAY_TMPDIR:-} ]] || rm -rf "$folder"
}

# A step for each machine, so that losing Ray on one leaves the others running.
start_ray() {
    srun --nodelist="$1" --nodes=1 --ntasks=1 --cpu-bind=none --export=ALL \
        bash -c "$(declare -f ray_node); ray_node \"\$@\"" ray "${@:2}" &
    steps+=($!)
}

# Through Slurm, as srun would turn SIGTERM into SIGKILL and leave Ray's folders behind.
stop_ray() {
    trap '' USR1 USR2 TERM
    local deadline=$((SECONDS + 60))
    while [[ $(jobs -pr) ]] && ((SECONDS < deadline)); do
        scancel --quiet --signal=TERM "$SLURM_JOB_ID" 2>/dev/null || true
        sleep 1
    done
    jobs -pr | xargs -r kill -KILL || true
}

steps_are_alive() {
    for step in "${steps[@]}"; do
        is_alive "$step" || return
    done
}

nodes_have_joined() {
    local check='import ray, sys; ray.init()
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]))'
    timeout 30 python -c "$check" "${#steps[@]}" &>/dev/null
}

wait_for_nodes() {
    until nodes_have_joined; do
        steps_are_alive || cannot_start "Ray has ended on a machine. Its output is above."
        ((SECONDS < patience)) || cannot_start "Ray's nodes have not all joined in $patience s."
        sleep 1
    done
}

# The first time, it is most likely the setup. Later, it is most likely a machine.
cannot_start() {
    ((requeues)) || fail 1 "$1"
    requeue 1 "$1"
}

# Takes the exit code and the reason.
requeue() {
    stop_ray
    ((requeues < max_requeues)) ||
        fail "$1" "$2 SHARDLINE_MAX_REQUEUES allows only $max_requeues requeues."
    echo "$2 Requeue $((requeues + 1)) of $max_requeues." >&2
    scontrol requeue "$SLURM_JOB_ID" || fail "$1" "Slurm has refused to requeue the job."
    exit "$1"
}

(($# && ${SLURM_JOB_ID:-0})) || fail 2 "Run it as: sbatch launch/slurm.sh CONFIG [key=value ...]"
patience=${SHARDLINE_START_SECONDS:-600}
max_requeues=${SHARDLINE_MAX_REQUEUES:-10}
requeues=${SLURM_RESTART_COUNT:-0}
[[ $patience,$max_requeues =~ ^[1-9][0-9]*,(0|[1-9][0-9]*)$ ]] ||
    fail 2 "SHARDLINE_START_SECONDS and SHARDLINE_MAX_REQUEUES must be whole numbers."

steps=()
trap stop_ray EXIT
trap 'exit 143' USR1 TERM
trap 'requeue 143 "The time limit is near."' USR2

# Left to itself, the run would take a new folder after each requeue, and so start over.
folder=$(run_folder "$@")
[[ $folder ]] || set -- "$@" "run.dir=runs/slurm-$SLURM_JOB_ID"

machines=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$head:$port
export RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # or Ray takes 30 s to end, with nothing to drain

start_ray "$head" --head --port="$port" --include-dashboard=false
wait_for_nodes
for machine in $machines; do
    [[ $machine == "$head" ]] || start_ray "$machine" --address="$RAY_ADDRESS"
done
wait_for_nodes

# Not under srun, which would turn SIGTERM into SIGKILL and leave the run no time to save.
python -m launch train "$@" &
driver=$!
stopped_by=
trap 'stopped_by=user; kill "$driver" || true' USR1 TERM
trap 'stopped_by=${stopped_by:-time}; kill "$driver" || true' USR2
while is_alive "$driver" && is_alive "${steps[0]}"; do
    sleep 1 || true
done
# Without its head, a driver would wait for a minute or more, and could save nothing.
kill -KILL "$driver" 2>/dev/null || true
code=0
wait "$driver" || code=$?

if ((code == 0)) || [[ $stopped_by == user ]]; then
    exit "$code"
fi
trap 'exit "$code"' USR1 TERM
if ((code == 143)) && [[ $stopped_by == time ]]; then
    requeue "$code" "The time limit is near."
elif ! { steps_are_alive && nodes_have_joined; }; then
    requeue "$code" "Ray has ended on a machine."
elif ((code > 128 && code != 129 && code != 130 && code != 143)); then
    requeue "$code" "The driver has died of signal $((code - 128))."
fi
# The run has ended itself and said why. A mistake or a divergence would only happen again.
exit "$code"
