"""Builds the `terminus-2` policy's settings and replies, and reads its requests."""

import json


def keys(*typed, done=False, seconds=1.5):
    commands = [{"keystrokes": text, "duration": seconds} for text in typed]
    return json.dumps({"analysis": "a", "plan": "p", "commands": commands, "task_complete": done})


def terminus(server, **settings):
    return server.policy | {"type": "terminus-2", **settings}


def texts(request):
    return [message["content"] for message in request["messages"]]
