# shellcheck shell=bash
# The container's end of a process's streams, for an environment whose exec has none. Each call is one exec, as root.
# $1 is a folder of FIFOs, and $2 picks the part.
folder=$1

alive() {
    local line
    read -r line <"/proc/$(<"$folder/pid")/stat" && [[ ${line##*) } != [ZX]* ]]
} 2>/dev/null

nap() { read -r -t "$1" <>"$folder/never"; }

# Prints what a stream holds, up to 1 MiB, as one line. Naps let the parts of one reply travel together.
drain() {
    for ((n = 0; n < 64; n++)); do
        read -r -t 0 || { nap 0.03; read -r -t 0; } || break
        dd bs=65536 count=1 2>/dev/null
    done | base64 | tr -d '\n'
    echo
}

case $2 in
    start)  # The process holds both ends of each FIFO, so none of them closes between calls.
        hash mkfifo dd base64 tr && mkdir -m 700 "$folder" && mkfifo "$folder"/{0,1,2,never} || exit
        set -m
        "${@:3}" <>"$folder/0" 1<>"$folder/1" 2<>"$folder/2" &
        echo $! >"$folder/pid"
        ;;
    write)  # The bytes are in $3, as base64, or else in the uploaded file $4.
        alive || exit
        {
            if [[ $3 ]]; then base64 -d <<<"$3"; else cat -- "$4" && rm -f -- "$4"; fi
        } >"$folder/0"
        ;;
    read)  # Waits for output, for a while.
        printf llenvs-ray >/proc/$$/comm
        exec 3<>"$folder/1" 4<>"$folder/2" || exit
        until read -r -t 0 <&3 || read -r -t 0 <&4 || ((SECONDS >= 20)); do
            alive || { echo 'llenvs-ray-gone'; exit; }
            nap 0.02
        done
        printf 'llenvs-ray-1 %s\nllenvs-ray-2 %s\n' "$(drain <&3)" "$(drain <&4)"
        ;;
esac
