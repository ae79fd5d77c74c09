FROM localhost/llenvs-ray-base
WORKDIR /app
COPY activate tools/
COPY widget widget/
