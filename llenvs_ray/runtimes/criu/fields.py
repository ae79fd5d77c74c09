"""The numbers of the fields that the engine reads or edits in CRIU's image files, and some of their values."""

# files.img
FILE_ID, FILE_REGULAR, FILE_UNIX_SOCKET = 2, 3, 16
REGULAR_NAME, REGULAR_IS_EXTERNAL = 6, 9
SOCKET_STATE, SOCKET_NAME, SOCKET_IS_DELETED, SOCKET_MOUNT, STATE_CONNECTED = 4, 11, 15, 17, 1

# remap-fpath.img and ghost-file-ID.img, which hold the files that were deleted while in use.
REMAP_MAGIC, REMAP_FILE_ID, REMAP_GHOST_ID, REMAP_KIND, KIND_GHOST = 0x59133954, 1, 2, 3, 1
GHOST_MAGIC, GHOST_UID, GHOST_GID, GHOST_MODE = 0x52583605, 1, 2, 3

# inventory.img and ids-PID.img
INVENTORY_OWN_IDS, INVENTORY_TCP_CLOSE, INVENTORY_NETWORK_LOCK, NO_NETWORK_LOCK = 3, 10, 11, 2
PID_NAMESPACE, NAMESPACES_BUT_PID_AND_IPC = 5, (6, 8, 9, 10, 11, 12)

# timens-ID.img
CLOCK_MONOTONIC, CLOCK_BOOTTIME, TIME_SECONDS, TIME_NANOSECONDS = 1, 2, 1, 2

# mountpoints-ID.img
MOUNT_DEVICE, MOUNT_ROOT, MOUNT_POINT = 3, 6, 7
