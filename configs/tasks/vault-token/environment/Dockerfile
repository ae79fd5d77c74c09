FROM localhost/llenvs-ray-base
COPY vault /usr/local/bin/
WORKDIR /app
