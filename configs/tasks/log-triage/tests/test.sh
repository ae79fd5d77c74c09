#!/bin/bash
right=0
check() { [[ $(xargs <"/app/report/$1") == "$2" ]] && right=$((right + 1)) || echo "$1 is wrong"; }
check errors.txt 60
check top-client.txt 192.0.2.77
check missing.txt '/admin /favicon.ico /old/cart'
awk -v right=$right 'BEGIN {print right / 3}' >/logs/verifier/reward.txt
