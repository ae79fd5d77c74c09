FROM localhost/llenvs-ray-base
WORKDIR /app
COPY load-orders sql report.sql ./
