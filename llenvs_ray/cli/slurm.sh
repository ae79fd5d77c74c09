# shellcheck shell=bash disable=SC2154,SC2329  # slurm.py defines the variables above this. Traps call the functions.

# Slurm sends USR1 shortly before the time limit. The step in progress then stores its work and stops.
warned='' step=''
on_warning() {
    warned=1
    [[ $step ]] && kill -TERM "$step"
}
trap on_warning USR1

# Bash runs a trap only between commands, so a long command runs in the background while the script waits for it.
run_step() {
    [[ $warned ]] && return 130
    "$@" &
    step=$!
    until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done
    ((status == 128 + $(kill -l USR1))) && { wait "$step"; status=$?; }
    step=''
    return $status
}

await_model() {
    local url code deadline=$((SECONDS + model_wait_sec))
    for url in "${model_urls[@]}"; do
        until code=$(curl -s -m 5 --noproxy '*' -o /dev/null -w '%{http_code}' "${url%/}/models") && ((code < 500)); do
            kill -0 "$server" 2>/dev/null || { echo 'The model server exited.'; return 1; }
            ((SECONDS < deadline)) || { echo "The model server did not answer at $url in time."; return 1; }
            sleep 1
        done
    done
}

# A node that passes leaves a file, which names the kinds of container that start on it.
check_nodes() {
    # shellcheck disable=SC2016  # Each node expands these.
    local script='report=$(timeout -k 30 1200 "$@" 2>&1) &&
        sed -nE "/^(.*:)?(containers|network) +ok$/p" <<<"$report" >"$0/fit.$SLURMD_NODENAME"
        sed "s|^|$SLURMD_NODENAME: |" <<<"$report"'
    local check=(bash -c "$script" "$cluster" "${engine[@]}" doctor --node "${job[@]}")
    "${check[@]}" &
    ((others)) && timeout -k 30 1300 "${on_the_others[@]}" "${check[@]}"
    wait
}

finish() {
    local status=$1
    [[ $server ]] && kill -TERM -- "-$server" 2>/dev/null
    # This signals the job steps on the other nodes, but not this script.
    scancel --signal=TERM "$SLURM_JOB_ID" 2>/dev/null
    ((${#nodes[@]})) && kill -TERM "${nodes[0]}" 2>/dev/null
    ((${#nodes[@]})) && wait "${nodes[@]}"
    rm -rf -- "$cluster"
    # Status 130 or 143 means that a step was interrupted, so there is work left.
    if [[ $warned ]] && ((status == 130 || status == 143)); then
        if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
            echo 'The time is nearly up. Requeueing.'
            scontrol requeue "$SLURM_JOB_ID"
        else
            echo "Not requeued, after $max_requeues times. Submit the script again to go on."
        fi
    fi
    exit "$status"
}

# These variables point to the login session's runtime folder. If a compute node lacks it, Podman does not start.
[[ $XDG_RUNTIME_DIR == /run/user/* ]] && unset XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS

others=$((SLURM_JOB_NUM_NODES - 1)) head=127.0.0.1
elsewhere=(srun --exclude="$SLURMD_NODENAME" --mpi=none --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0)
elsewhere+=(--whole --cpu-bind=none)  # A site's default can bind each task to one core of its allocation.
on_the_others=("${elsewhere[@]}" --nodes="$others" --ntasks="$others") nodes=()
if ((others)); then
    read -r head _ < <(getent ahostsv4 "$(uname -n)")
    # Debian resolves a machine's own name to a loopback address. So ask another node which address this one has.
    if [[ ! $head || $head == 127.* ]]; then
        head=$("${elsewhere[@]}" --nodes=1 --ntasks=1 printenv SLURM_LAUNCH_NODE_IPADDR) || exit
    fi
fi

# The nodes find each other through this folder, which holds the head's address and the cluster's token.
mkdir -p -- "${output%/*}" && cluster=$(mktemp -d -- "$output.cluster.XXXXXX") || exit

export no_proxy=${no_proxy:-$NO_PROXY},localhost,127.0.0.1,$head
server=''
if [[ $model_server ]]; then
    setsid bash -c "$model_server" &
    server=$!
fi

# Tasks that were prepared on a login node are skipped. If a task fails here (status 1), the run stores its errors.
run_step "${engine[@]}" prepare "${job[@]}" || (($? == 1)) || finish "$status"
[[ ! $server ]] || run_step await_model || finish $?
job+=("${model_overrides[@]//@HEAD@/$head}" cluster.address=null)

# A node first tries the job's containers and its model. If that fails, it does not join, and the others do the work.
run_step check_nodes || finish $?
[[ -e $cluster/fit.$SLURMD_NODENAME ]] || { echo 'The first node cannot run the job.'; finish 1; }

unset ROCR_VISIBLE_DEVICES  # Slurm sets it for AMD's GPUs, and Ray then refuses to start.
"${engine[@]}" node --head --ip="$head" "$cluster" &
nodes=($!)
if ((others)); then
    # shellcheck disable=SC2016  # Each node expands these.
    if_fit='own=${0%/*}/fit.$SLURMD_NODENAME; [[ -e $own ]] && ! grep -qvxFf "$own" "$0" && exec "$@"
        echo "$SLURMD_NODENAME is left out."'
    "${on_the_others[@]}" bash -c "$if_fit" "$cluster/fit.$SLURMD_NODENAME" "${engine[@]}" node "$cluster" &
    nodes+=($!)
fi
until [[ -e $cluster/address ]]; do
    kill -0 "${nodes[0]}" 2>/dev/null || finish 1
    sleep 1
done
run_step "${engine[@]}" "${command[@]//@HEAD@/$head}" "${job[@]}" "cluster.folder='${cluster//\'/\'\'}'"
finish $?
