#!/bin/bash
plan=$(echo 'EXPLAIN QUERY PLAN SELECT sum(cents) FROM orders WHERE customer = 42' | /app/sql)
echo "plan: $plan"
if [[ $plan == *SEARCH* && $(cat /app/result.txt) == 24684 ]]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
