#!/bin/bash
if tar -tzf /app/dist/widget-2.4.1-stable.tar.gz | grep -q widget.py; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
