"""The client of `llenvs-ray serve`. The trainers' adapters are in the modules `trl`, `verl` and `skyrl`."""

from llenvs_ray_client.async_client import AsyncClient, AsyncEpisode
from llenvs_ray_client.protocol import ServiceError
from llenvs_ray_client.results import Rollout, StartState
from llenvs_ray_client.sync_client import Client, Episode

__all__ = ["AsyncClient", "AsyncEpisode", "Client", "Episode", "Rollout", "ServiceError", "StartState"]
