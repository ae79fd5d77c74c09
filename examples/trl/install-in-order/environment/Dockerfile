FROM localhost/llenvs-ray-base
COPY pkg /usr/local/bin/
