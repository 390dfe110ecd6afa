"""The HTTP frontend: JSON, server-sent events, the OpenAPI document and the playground."""
