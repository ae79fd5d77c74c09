"""When the client sends a request again, and when it gives up."""

import json

import httpx
import pytest

from llenvs_ray_client import Client, ServiceError, protocol


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "_RETRY_SECONDS", 0.001)
    (tmp_path / "service.json").write_text(json.dumps({"url": "http://127.0.0.1:1", "token": "old"}))
    return Client.from_folder(tmp_path, retry_sec=0.1)


def test_a_request_that_the_service_takes_and_cannot_play_is_not_tried_for_ever(client):
    paths, lines = [], b'{"id": "a"}\n{"error": {"status": 503, "detail": "The disk is full."}}\n'
    transport = httpx.MockTransport(
        lambda request: paths.append(request.url.path) or httpx.Response(200, content=lines)
    )
    client._http = httpx.Client(transport=transport)
    with pytest.raises(ServiceError, match="The disk is full"):
        client.rollouts(task="t")
    assert paths.count("/rollouts") == 3


def test_every_call_that_met_a_restarted_service_follows_it_to_its_new_token(client, tmp_path):
    client._address.reread()
    calls = [protocol.Retries(client._address) for _ in range(2)]
    (tmp_path / "service.json").write_text(json.dumps({"url": "http://127.0.0.1:1", "token": "new"}))
    assert [each.pause_after(ServiceError(401, "")) for each in calls] == [0, 0]
    with pytest.raises(ServiceError):
        calls[0].pause_after(ServiceError(401, ""))


def test_a_service_that_is_not_there_is_named(tmp_path):
    with pytest.raises(ServiceError, match=r"There is no .*service\.json"):
        Client.from_folder(tmp_path, retry_sec=0).tasks()
