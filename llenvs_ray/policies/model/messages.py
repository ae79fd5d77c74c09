"""Builds chat messages in OpenAI's format."""

from llenvs_ray.policies.model.transport import Json


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant_message(text: str) -> Json:
    return {"role": "assistant", "content": text}
