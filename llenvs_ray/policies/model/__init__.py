"""Sends requests to a language model server, on behalf of the policies that use a model."""
