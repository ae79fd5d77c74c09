# shellcheck shell=bash
# The file tools. They run as the policy's user, and $2 is a path that starts with / or ./
case $1 in
    read)  # $3 is the most bytes.
        [[ -e $2 ]] || { echo 'No such file, or no permission to reach it.'; exit 1; }
        [[ -f $2 ]] || { echo 'This is not a regular file.'; exit 1; }
        size=$(wc -c <"$2") || exit
        ((size <= $3)) || { echo "The file has $size bytes, and read_file takes $3 at most. Read a part of it."; exit 1; }
        exec cat -- "$2"
        ;;
    write)  # $3 is a file with the content.
        [[ -e $2 && ! -f $2 ]] && { echo 'This is not a regular file.'; exit 1; }
        mkdir -p -- "${2%/*}/" && exec cat -- "$3" >"$2"
        ;;
esac
