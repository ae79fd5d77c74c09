#!/bin/bash
if token=$(curl -fsS 127.0.0.1:8200/token) && [[ $(cat /app/token.txt) == "$token" ]]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
