"""An OpenAI-compatible server on loopback.

A test sets `respond` to a function that takes a request. The function returns the text of a reply, the whole body of a
reply, a tuple of status, body and optional headers, or bytes, which are sent as they are.
"""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "authorization": self.headers["Authorization"]})
        match self.server.respond(request):
            case str(text):
                self.answer(200, completion(text))
            case dict(body):
                self.answer(200, body)
            case bytes(raw):
                self.wfile.write(raw)
            case answer:
                self.answer(*answer)

    def answer(self, status, body, headers=None):
        content = json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            for header in (headers or {"Retry-After-Ms": "1"}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0, answers=("SUBMIT",), host="127.0.0.1"):
        super().__init__((host, port), Handler)
        self.requests, self.models = [], ["m"]
        self.script(*answers)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.policy = {"type": "openai", "model": "m", "base_url": self.url}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, *answers):
        """Gives these answers in turn, one for each request, and then repeats the last one."""
        left = list(answers)
        self.respond = lambda _: left.pop(0) if len(left) > 1 else left[0]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def completion(text, finish_reason="stop", tokens=(10, 5), **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **message}}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


def calling(*wanted, **message):
    """A reply of tool calls, each given as its name and the text of its arguments."""
    calls = [
        {"id": f"id{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(wanted)
    ]
    return completion(None, "tool_calls", tool_calls=calls, **message)


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers


def steps_taken(request):
    return sum(message["role"] == "assistant" for message in request["messages"])
