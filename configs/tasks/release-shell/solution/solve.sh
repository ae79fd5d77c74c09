#!/bin/bash
# shellcheck source=/dev/null disable=SC2164
source /app/tools/activate
cd /app/widget
export CHANNEL=stable
release
