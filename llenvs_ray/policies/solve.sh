# shellcheck shell=bash
folder=/solution
mkdir "$folder" 2>/dev/null || folder=$(mktemp -d) || exit
trap 'rm -rf "$folder"' EXIT
base64 -d | tar -x -z -m -o -C "$folder" && "$folder/solve.sh"
