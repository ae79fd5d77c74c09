#!/bin/bash
./load-orders
echo "EXPLAIN QUERY PLAN $(cat report.sql)" | ./sql
echo 'CREATE INDEX by_customer ON orders (customer, cents)' | ./sql
./sql <report.sql >result.txt
