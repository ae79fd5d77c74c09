# shellcheck shell=bash
# Prints a line for each mount, /dev entry and mounted /etc file, which are outside the root filesystem. The channel
# saves the first list, and the probe compares later lists with it. It uses only builtins.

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
    # No snapshot holds these files if they are mounts.
    for file in /etc/resolv.conf /etc/hostname /etc/hosts; do
        [[ "${rows[*]}" == *" $file "* ]] && mapfile -t row <"$file" && printf 'edited %s %q\n' "$file" "${row[*]}"
    done
    return 0
}
