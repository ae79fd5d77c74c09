"""Finding, loading and filtering Harbor tasks, and describing the containers that each one needs."""

import os

# Harbor and litellm read these variables on import. Without them, both make network requests.
os.environ["HARBOR_TELEMETRY"] = "0"
os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
