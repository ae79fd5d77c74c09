"""Harbor tasks: finding, loading and filtering them, and saying what container each needs."""

import os

# Harbor and litellm read these on import, and otherwise call out.
os.environ["HARBOR_TELEMETRY"] = "0"
os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
