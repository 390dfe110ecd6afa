"""Shared by the gRPC and HTTP frontends: settings, access control, limits, statuses, monitoring and dispatch."""
