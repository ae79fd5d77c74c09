"""The prompts and reply format of Harbor's Terminus-2 agent, as a policy whose states can be branched."""
