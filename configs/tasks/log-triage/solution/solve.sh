#!/bin/bash
mkdir -p report && zcat -f /var/log/shop/access.log* >all.log
awk '$9 >= 500' all.log | wc -l >report/errors.txt
cut -d ' ' -f 1 all.log | sort | uniq -c | sort -rn | awk 'NR == 1 {print $2}' >report/top-client.txt
awk '$9 == 404 {print $7}' all.log | sort -u >report/missing.txt
