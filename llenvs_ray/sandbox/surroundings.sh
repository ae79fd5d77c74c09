# shellcheck shell=bash
# Prints what a container has beside its root filesystem, a line each. The channel keeps the first such list, and the
# probe compares. Builtins only.

print_surroundings() {
    local rows row file
    mapfile -t rows </proc/self/mounts
    for row in "${rows[@]}"; do
        row=${row#* }
        # These come and go with the runtime's restore, and are not the policy's.
        [[ $row == /proc/* || $row == /sys/* ]] || printf 'mount %s\n' "${row%% *}"
    done
    for file in /dev/{*,.[!.]*,..?*}; do
        [[ $file != /dev/.llenvs* && (-e $file || -L $file) ]] && printf 'tmpfs %q\n' "$file"
    done
    # Where these are mounts, no snapshot holds them.
    for file in /etc/resolv.conf /etc/hostname /etc/hosts; do
        [[ "${rows[*]}" == *" $file "* ]] && mapfile -t row <"$file" && printf 'edited %s %q\n' "$file" "${row[*]}"
    done
    return 0
}
