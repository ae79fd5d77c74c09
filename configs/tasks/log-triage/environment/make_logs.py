import gzip
from pathlib import Path

folder = Path("/var/log/shop")
folder.mkdir(parents=True)
for day, name in enumerate(["access.log.2.gz", "access.log.1.gz", "access.log"]):
    lines = []
    for n in range(2000):
        client = "192.0.2.77" if day < 2 and n % 4 == 0 else f"198.51.100.{n % 23}"
        path, status = f"/item/{n % 50}", 503 if n % 100 == day else 200
        if n % 400 == 399:
            path, status = ["/favicon.ico", "/old/cart", "/admin"][day], 404
        lines.append(f'{client} - - [{day + 1:02}/Mar/2025:10:00:00 +0000] "GET {path} HTTP/1.1" {status} 512\n')
    content = "".join(lines).encode()
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
