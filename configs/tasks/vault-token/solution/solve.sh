#!/bin/bash
vault start
curl -sS -X POST 127.0.0.1:8200/unseal
curl -fsS 127.0.0.1:8200/token >token.txt
